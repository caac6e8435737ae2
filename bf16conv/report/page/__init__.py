"""A report as one HTML page that needs no network. Python writes the text; the scripts draw charts and tables."""

import math
import re
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from bf16conv.report import numbers, task_wording, wording
from bf16conv.report.data import FolderData, ProjectData, ReportData
from bf16conv.report.numbers import counted, percent
from bf16conv.report.offers import offers
from bf16conv.report.page import banner, figures
from bf16conv.report.quoting import command_line
from bf16conv.report.sentences import sentence
from bf16conv.search.summary import worst_batch_error


def render(report: ReportData | FolderData) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"percent": percent, "aligned": wording.aligned_percent, "counted": counted}
    environment.filters |= {"with_flags": _with_flags, "sentence": sentence}
    environment.tests["finite"] = math.isfinite
    modules = (banner, figures, numbers, task_wording, wording)
    environment.globals |= {module.__name__.rpartition(".")[2]: module for module in modules}
    environment.globals |= {"offers": offers, "worst_batch_error": worst_batch_error, "command_line": command_line}
    kind = {"is_folder": isinstance(report, FolderData), "is_project": isinstance(report, ProjectData)}
    return environment.get_template("page.html.jinja").render(report=report, **kind)


def render_framed(report: ReportData | FolderData) -> str:
    """For a notebook, whose own styles and scripts must not meet the page's."""
    frame = Markup('<iframe sandbox="allow-scripts" style="width:100%;height:640px;border:0" srcdoc="{}"></iframe>')
    return str(frame.format(render(report)))


def _with_flags(text: str) -> Markup:
    """A line must not break inside a flag or a target's name, as it may at any hyphen."""
    flag = r"(?<![^\s(])(--|ort-)[a-z][a-z0-9-]{,20}(?![\w-])"
    return Markup(re.sub(flag, r'<code class="flag">\g<0></code>', str(escape(text))))
