"""An option that is declared once reaches each command and function that it belongs to, and no other."""

import inspect
import shlex

import pytest

import bf16conv
from bf16conv.cli import main
from bf16conv.config.request import CHOICES, OPTIONS, Request, flag_of

FILES = {"output", "beside", "save_rules", "save_inputs", "json", "html", "markdown"}  # in Python, methods write those


def keywords(function):
    return {name for name, each in inspect.signature(function).parameters.items() if each.kind is each.KEYWORD_ONLY}


def flags(command):
    return {name for name in OPTIONS if any(flag_of(name) in each.opts for each in main.commands[command].params)}


def test_pythons_functions_take_their_commands_options():
    assert flags("convert") == OPTIONS.keys() - {"recorded", "kernels"}
    assert keywords(bf16conv.convert) == keywords(bf16conv.tune) == flags("convert") - FILES | {"kernels"}
    assert keywords(bf16conv.convert_folder) == keywords(bf16conv.convert) | {"beside"}
    assert keywords(bf16conv.diff) == flags("diff") - FILES | {"kernels"}
    assert flags("explain") == {*CHOICES, "rules", "json"}


@pytest.mark.parametrize(
    "line",
    [
        "-o a.onnx --dtype float16 --keep-fp32 a --keep-fp32 b --data x --data y --tolerance 0.9% --tune --single-file",
        "--shape x=1x3 --metric cosine --tolerance 99% --metric rel_l2 --tolerance a=1% --metric rel_l2 --tolerance 2%",
        "--metric max_abs --tolerance 0.5 --metric f.py:g --carry a=b --steps 3 --atol 0.0 --external-data",
    ],
)
def test_a_request_is_printed_as_the_flags_that_made_it(line):
    given = main.commands["convert"].make_context("convert", ["m.onnx", *shlex.split(line)]).params
    del given["model"]
    assert shlex.join(word for flag in Request.of(**given).flags() for word in flag) == line
