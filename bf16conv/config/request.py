"""All that a user can ask for, as one typed request.

Each field declares an option once: for its flag, for the check of its Python argument, for a rule file's `[options]`,
and for the commands that a report offers.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from pathlib import Path
from typing import Any, Self

from bf16conv.config import kinds
from bf16conv.config.kinds import Kind, as_typed_percent, is_path
from bf16conv.config.rules import NodeInfo, Rule
from bf16conv.config.targets import ANY_RUNTIME, TARGETS
from bf16conv.support.errors import Error
from bf16conv.support.files import StrPath

DTYPES = ("bfloat16", "float16")
AUTO = "auto"
PRESETS = ("balanced", "autocast", "all", "weights")
REPORTS = ("json", "html", "markdown")
EVERY_OUTPUT = "*"
DEFAULT_STEPS = 100
AGREEMENTS = ("boxes", "entities")  # the share of what float32 finds that stays
GENERATION_METRICS = ("disagreement", "kl", "wer")
# The metrics whose figures are shares, and so are written as percentages.
IN_PERCENT = {"rel_l2", "mismatches", "cosine", "top1", "accuracy", "recall", "disagreement", "wer", *AGREEMENTS}

Selector = str | Callable[[NodeInfo], bool]
Metric = str | Callable[..., Any]
Limits = tuple[tuple[str, float], ...]  # one metric's tolerances, each with the output that it is for
Flag = tuple[str, ...]  # its name, then its value if it takes one


@dataclass(frozen=True)
class Spec:
    kind: Kind
    help: str = ""  # without one, it has no flag
    metavar: str | None = None
    default: Any = None  # that applies if neither the request nor a rule file has a value
    values: tuple[str, ...] = ()  # all that it may be, if that is a closed list
    flag: str | None = None  # if that is not its name
    needs_a_run: bool = False  # so it cannot go with --no-verify


def _option(kind: Kind, help: str = "", metavar: str | None = None, *, unset: Any = None, **details: Any) -> Any:
    """Declares a field. Until it is given, it is false or empty."""
    empty = {"switch": False, "list": (), "table": {}}.get(kind.form, unset)
    return field(default_factory=lambda: empty, metadata={"spec": Spec(kind, help, metavar, **details)})


@dataclass(frozen=True, kw_only=True)
class Choices:
    """How to convert. These are also the keys of a rule file's `[options]`."""

    dtype: str = _option(
        kinds.NAME,
        "The 16-bit type; auto tries both and keeps the better. A target with only one gets that.",
        unset="",
        default="bfloat16",
        values=(*DTYPES, AUTO),
    )
    preset: str = _option(kinds.NAME, "Which ops convert.", unset="", default="balanced", values=PRESETS)
    target: str = _option(
        kinds.NAME_OR_FILE,
        f"The runtime: {', '.join(TARGETS)}. If you open it with TF32 or the like off, add that as ,KEY=VALUE.",
        "NAME|FILE",
        unset="",
        default=ANY_RUNTIME,
    )
    keep_fp32: tuple[Selector, ...] = _option(
        kinds.SELECTORS, "Keep these node ids, ops or idioms in float32; id:NAME is just that node.", "GLOB"
    )
    force_narrow: tuple[Selector, ...] = _option(
        kinds.SELECTORS, "Convert these, even where that is likely to lose accuracy.", "GLOB"
    )
    narrow_all_io: bool = _option(kinds.SWITCH, "Make the model's inputs and outputs 16-bit too.")
    narrow_io: tuple[str, ...] = _option(kinds.GLOBS, "Make only these inputs and outputs 16-bit.", "GLOB")
    expand_rnn: bool = _option(kinds.SWITCH, "Turn LSTM, GRU and RNN into 16-bit MatMuls in a Scan.")
    no_fold: bool = _option(kinds.SWITCH, "Fold no constants into weights, and round each weight to nearest.")


@dataclass(frozen=True, kw_only=True)
class Request(Choices):
    """What was given, and no more: a rule file's value and a default are filled in later. Make one with `of`."""

    rules: tuple[StrPath | Rule, ...] = _option(kinds.RULES, "A rule file; a later one wins.", "FILE")

    # The inputs
    data: tuple[Any, ...] = _option(
        kinds.BATCHES,
        "Real inputs: .npz, .npy, Polygraphy .json, a folder of them, or your own loader. For an export, also .txt, "
        ".csv, .tsv, .jsonl or .json of texts or chats (FILE:COLUMN chooses), or a folder of pictures or sound. "
        "Of several, all count.",
        "PATH|FILE.py:FUNCTION",
    )
    shapes: Mapping[str, Sequence[int]] = _option(
        kinds.SHAPES, "Size these synthetic inputs.", "GLOB=DIMS", flag="shape"
    )
    dims: Mapping[str, int] = _option(kinds.DIMS, "Size a named axis everywhere.", "NAME=N", flag="dim")

    # The check
    metric: tuple[Metric, ...] = _option(
        kinds.METRIC,
        "What the tolerance bounds: rel_l2, max_abs; cosine, top1, recall (from below); disagreement, kl or wer of "
        "generated or CTC text; the share of boxes or entities that change; or the drop in accuracy or in your own "
        "score. Of several, the nth takes the nth tolerance.",
        "NAME|FILE.py:FUNCTION",
        default="rel_l2",
        needs_a_run=True,
    )
    tolerance: tuple[Limits, ...] = _option(kinds.TOLERANCE, "Fail beyond this.", "[OUTPUT=]X", needs_a_run=True)
    labels: str | None = _option(
        kinds.NAME_OR_FILE,
        "The labels' name in the data, or a .npy or .txt file of them: classes, or for wer transcripts.",
        "KEY|FILE",
        needs_a_run=True,
    )
    outputs: tuple[str, ...] = _option(kinds.GLOBS, "Compare only these outputs.", "GLOB")
    carry: Mapping[str, str] = _option(
        kinds.CARRY, "Feed this output back at each step.", "OUTPUT=INPUT", needs_a_run=True
    )
    steps: int | None = _option(kinds.TIMES, "How often --carry runs.", "N", default=DEFAULT_STEPS)
    generate: int | None = _option(kinds.TIMES, "Decode N tokens with both models.", "N", needs_a_run=True)
    atol: float | None = _option(
        kinds.AMOUNT, "Fail if any |converted - original| > atol + rtol * |original|.", "X", needs_a_run=True
    )
    rtol: float | None = _option(kinds.AMOUNT, "See --atol. The one not given is 0.", "X", needs_a_run=True)
    engine: str | None = _option(
        kinds.NAME,
        "What runs the converted model. By default it is emulated, with kernels from onnxruntime if that is installed, "
        "or else numpy. Real runtimes: ort-cpu, ort-webgpu, ort-cuda, tensorrt, ort:PROVIDER, openvino. Add a "
        "provider's options as NAME,KEY=VALUE.",
        "NAME",
    )
    kernels: Mapping[str, Callable[..., Any]] = _option(kinds.FUNCTIONS)
    layers: bool = _option(kinds.SWITCH, "Compare every tensor, and name the nodes to blame.", needs_a_run=True)
    recorded: Path | None = _option(
        kinds.FILE, "In place of CONVERTED, its outputs: a folder of .npz, or Polygraphy's or trtexec's JSON.", "PATH"
    )

    # What else to do, or not to do
    no_verify: bool = _option(kinds.SWITCH, "Only convert; run nothing.")
    tune: bool = _option(
        kinds.SWITCH, "Search for the most 16-bit work that meets --tolerance (1% if not given).", needs_a_run=True
    )
    no_mend: bool = _option(
        kinds.SWITCH, "With --data, do not keep the few nodes that make most of an error in float32."
    )
    max_seconds: float | None = _option(
        kinds.AMOUNT, "End in about this time for each model. A search keeps its best; an unfinished check fails.", "N"
    )

    # What to write
    output: Path | None = _option(
        kinds.FILE, "Where to write.", "PATH", default="beside MODEL, with .bf16 or .fp16 in the name"
    )
    beside: bool = _option(kinds.SWITCH, "Add NAME_bf16.onnx or NAME_fp16.onnx next to each float32 model.")
    external_data: bool | None = _option(kinds.EITHER, "Where the weights go.", default="as in MODEL")
    save_rules: Path | None = _option(kinds.FILE, "Write a rule file that makes the same model with no data.", "FILE")
    save_inputs: Path | None = _option(
        kinds.FILE, "Write the batches that were used, one .npz each.", "DIR", needs_a_run=True
    )
    json: Path | None = _option(kinds.FILE, "Write the result as JSON.", "FILE")
    html: Path | None = _option(
        kinds.FILE, "Write the report as a page, with every tensor's error.", "FILE", needs_a_run=True
    )
    markdown: Path | None = _option(kinds.FILE, "Write a short summary, as for a pull request.", "FILE")

    @classmethod
    def of(cls, **arguments: Any) -> Self:
        """Checks a function's or a command's arguments, and gives each its one form."""
        given = {name: _normalised(name, each) for name, each in arguments.items() if each is not None}
        given["metric"], given["tolerance"] = _paired(given.get("metric", ()), given.get("tolerance", ()))
        request = cls(**given)
        for conflict in _conflicts(request):
            raise Error(conflict)
        return request

    def has(self, name: str) -> bool:
        """Whether that option was given. An amount may be 0."""
        value = getattr(self, name)
        return bool(value) or (value is not None and OPTIONS[name].kind in {kinds.AMOUNT, kinds.EITHER})

    @property
    def reports(self) -> dict[str, Path]:
        """The reports to write, by their form."""
        return {form: path for form in REPORTS if (path := getattr(self, form))}

    def gates(self) -> list[tuple[Metric, Limits]]:
        """Each metric with its tolerances."""
        metrics = self.metric or (OPTIONS["metric"].default,)
        return [(metric, self.tolerance[at] if at < len(self.tolerance) else ()) for at, metric in enumerate(metrics)]

    def flags(self) -> list[Flag]:
        """The flags that ask for the same. A placeholder stands for a value that exists only inside a program."""
        found: list[Flag] = [("-o", str(self.output))] if self.output else []
        for name, spec in OPTIONS.items():
            if name == "metric":
                found += self._gate_flags()
            elif spec.help and self.has(name) and name not in {"output", "tolerance"}:
                found += dict.fromkeys(_flags(name, getattr(self, name)))
        return found

    def _gate_flags(self) -> Iterator[Flag]:
        for metric, limits in self.gates():
            spell = as_typed_percent if isinstance(metric, str) and metric in IN_PERCENT else str
            bounds = [f"{name}=" * (name != EVERY_OUTPUT) + spell(limit) for name, limit in dict(limits).items()]
            for at in range(max(len(bounds), 1)):
                if self.metric and (len(self.metric) > 1 or not at):  # of several, the nth takes the nth tolerance
                    yield from _flags("metric", (metric,))
                yield from (("--tolerance", bound) for bound in bounds[at : at + 1])


OPTIONS: dict[str, Spec] = {each.name: each.metadata["spec"] for each in fields(Request)}
CHOICES = {each.name: OPTIONS[each.name] for each in fields(Choices)}


def flag_of(name: str) -> str:
    return f"--{((name in OPTIONS and OPTIONS[name].flag) or name).replace('_', '-')}"


def _normalised(name: str, given: Any) -> Any:
    kind = OPTIONS[name].kind
    if isinstance(given, Iterator) and name != "data":  # or checking it would use it up
        given = list(given)
    kinds.check(name, given, kind)
    if name == "data":  # any other list is one source, whose items are batches
        are_paths = isinstance(given, list | tuple) and given and all(map(is_path, given))
        return tuple(given) if are_paths else (given,)
    if kind.form == "list":
        return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else (given,)
    if kind.form == "table":
        return dict(given)
    if kind in {kinds.SWITCH, kinds.EITHER}:
        return bool(given)
    return Path(given) if kind is kinds.FILE else os.fspath(given) if is_path(given) else given


def _paired(metrics: Sequence[Metric], tolerances: Sequence[Any]) -> tuple[tuple[Metric, ...], tuple[Limits, ...]]:
    """Lists each metric once, and its tolerances at the same place. A single metric gets them all."""
    named = list(metrics) or [OPTIONS["metric"].default]
    if len(tolerances) > len(named) and any(each != named[0] for each in named):
        raise Error(
            f"there are {len(named)} metrics and {len(tolerances)} tolerances; the nth tolerance belongs to the nth "
            "metric, so name a metric again for each further one"
        )
    named += named[:1] * (len(tolerances) - len(named))
    distinct = [each for at, each in enumerate(named) if each not in named[:at]]
    limits: list[list[tuple[str, float]]] = [[] for _ in distinct]
    for metric, tolerance in zip(named, tolerances, strict=False):
        table = tolerance if isinstance(tolerance, Mapping) else {EVERY_OUTPUT: tolerance}
        limits[distinct.index(metric)] += ((name, float(limit)) for name, limit in table.items())
    return () if distinct == [OPTIONS["metric"].default] else tuple(distinct), tuple(map(tuple, limits)) * any(limits)


def _conflicts(request: Request) -> Iterator[str]:
    def among(names: Iterable[str]) -> Iterator[str]:
        return map(flag_of, filter(request.has, names))

    if request.no_verify:
        running = among(name for name, spec in OPTIONS.items() if spec.needs_a_run)
        yield from (f"--no-verify runs nothing, so it cannot go with {flag}" for flag in running)
    if request.recorded:
        lacking = among(("engine", "target", "layers", "carry", *["generate"] * ((request.generate or 0) > 1)))
        yield from (f"--recorded holds only the outputs of one run a batch, so it cannot go with {f}" for f in lacking)
    if "wer" in request.metric:
        yield from (f"--metric wer generates text, so it cannot go with {f}" for f in among(("carry", "recorded")))
        if "accuracy" in request.metric:
            yield "--labels is either classes or transcripts, so --metric wer cannot go with --metric accuracy"
    elif not request.generate:
        yield from (f"--metric {name} needs --generate N" for name in GENERATION_METRICS if name in request.metric)
    needs = {
        ("recorded", "data"): "--recorded needs --data, the batches that the outputs were recorded on",
        ("labels", "data"): "--labels needs --data",
        ("steps", "carry"): "--steps needs --carry OUTPUT=INPUT",
    }
    yield from (text for (name, other), text in needs.items() if request.has(name) and not request.has(other))
    clashes = {
        ("beside", "output"): "--beside writes next to each original, so it cannot go with -o",
        ("generate", "carry"): "--generate feeds the cache back itself, so it cannot go with --carry",
        ("shapes", "data"): "--shape sizes synthetic inputs, so it cannot go with --data",
    }
    yield from (text for names, text in clashes.items() if all(map(request.has, names)))


def _flags(name: str, value: Any) -> Iterator[Flag]:
    flag, kind = flag_of(name), OPTIONS[name].kind
    if isinstance(value, bool):
        yield (flag if value else "--single-file",)
    elif kind.form == "table":
        for key, entry in value.items():
            yield flag, f"{key}={'x'.join(map(str, entry)) if name == 'shapes' else entry}"
    else:
        for entry in value if kind.form == "list" else [value]:
            yield (flag, str(entry)) if isinstance(entry, str | os.PathLike | Real) else kind.placeholder
