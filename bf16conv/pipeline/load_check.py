"""Tries a written model on its target, where that is installed. For other runtimes, their tables answer."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from bf16conv.backends.interface import Feed
from bf16conv.backends.registry import REAL_RUNTIMES
from bf16conv.backends.runtime import Runtime, in_own_types
from bf16conv.backends.worker import Crashed, TimedOut, Unavailable, Worker
from bf16conv.conversion.summary import ConversionSummary
from bf16conv.ir.graph import Model
from bf16conv.ir.io.save import scratch_draft
from bf16conv.support.diagnostics import failure
from bf16conv.support.errors import ExecutionError, brief
from bf16conv.verify.evaluator import Evaluator

_PATIENCE = 120  # seconds


@dataclass(frozen=True)
class Load:
    """What a runtime did with a file. With neither a version nor a refusal, it gave no answer in time."""

    version: str | None = None
    refusal: str | None = None
    original: "Load | None" = None  # what it did with the original, if it refused this


@contextmanager
def trying_target(written: Model, evaluator: Evaluator) -> Iterator[list[Load]]:
    """Loads the file and runs one batch while the block runs. The list has the answer afterwards, if there is one."""
    found, runtime = list[Load](), REAL_RUNTIMES.get(written.target.name if written.target else "")
    if not (runtime and written.file and runtime.can_be_tried()):
        yield found
        return
    feed: Feed = {}
    with suppress(ExecutionError):  # with no valid input, it is only loaded
        feed = evaluator.typical_feed()
    runtime, path, original, workers = (
        runtime.for_target(written.target),
        written.file,
        evaluator.original,
        [first := Worker()],
    )

    def try_both() -> None:
        load = _try(runtime, path, in_own_types(written, feed), first)
        if load and load.refusal and workers:
            workers.append(worker := Worker())
            with scratch_draft() as draft:
                path_before = original.file or next(iter(draft.write(original, None)))
                load = replace(load, original=_try(runtime, path_before, feed, worker))
        found.extend(filter(None, [load]))

    with ThreadPoolExecutor(1) as pool:
        try:
            trying = pool.submit(try_both)
            yield found
            trying.result()
            if runtime.runs and any(load.original and load.original.refusal for load in found):
                try:
                    runtime.machine()
                except Unavailable:  # as with no GPU: it refuses every file, which says nothing of this one
                    found.clear()
        finally:  # Ctrl-C must not wait for the runtime
            while workers:
                workers.pop().close()


def with_load(summary: ConversionSummary, load: Load | None) -> ConversionSummary:
    """A target that takes the original and refuses the result fails the conversion."""
    if not load:
        return summary
    (fit,), shortfalls = summary.runtimes, summary.shortfalls
    if load.version:
        fit = replace(fit, stopped_by=None, target_helps=False, loaded_in=load.version)
    elif not load.refusal:
        fit = replace(fit, timed_out_after=_PATIENCE)
    else:
        is_ours = not (load.original and load.original.refusal)
        refusal = load.refusal + " (it refuses the original too)" * (not is_ours)
        # TensorRT-RTX has no plugins, so its refusal of both files says nothing of full TensorRT.
        stop = fit.stopped_by or (None if fit.plugins and not is_ours else refusal)
        fit = replace(fit, stopped_by=stop, refusal=refusal, target_helps=is_ours)
        shortfalls += (failure("target_refuses_result", target=fit.name, refusal=refusal),) * is_ours
    return replace(summary, runtimes=(fit,), shortfalls=shortfalls)


def _try(runtime: Runtime, path: Path, feed: Feed, worker: Worker) -> Load | None:
    try:
        machine = runtime.try_file(path, feed, worker, _PATIENCE)
    except Unavailable:
        return None
    except TimedOut:
        return Load()
    except (RuntimeError, Crashed, ValueError) as error:  # the last, if its pipe was closed to stop it
        return Load(refusal=brief(error))
    return Load(f"{machine.runtime} {machine.version}" + f", on {machine.device}" * (runtime.name == "ort-cpu"))
