"""Sentences on real runtimes."""

import math
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from bf16conv.blame.measured import Deviation
from bf16conv.report.numbers import percent


def _wrong_in_float32(runtime: str, error: float, crash: str | None, **_: Any) -> str:
    how = (
        "it cannot run the original either"
        if crash
        else "it breaks the original's outputs too"
        if math.isinf(error)
        else f"the original is {percent(error)} off there too"
    )
    return f"{runtime} is wrong in float32: {how}, so the conversion is not to blame"


def _effect(error: float) -> str:
    return "would break an output" if math.isinf(error) else f"would make the error about {percent(error)}"


def _ran_on_cpu(moved: str, share: float | None, **_: Any) -> str:
    part = "an unknown share" if share is None else percent(share)
    return f"{moved} ran on the CPU instead, with {part} of the multiply-adds"


def _deviates(first: Sequence[Deviation], keep_fp32: Sequence[str], **_: Any) -> str:
    def error(value: float) -> str:
        return "a NaN or Inf" if math.isinf(value) else percent(value)

    places = "; ".join(
        f"{d.op} {d.node}: {error(d.rel_l2)} where {error(d.emulated_rel_l2)} was emulated" for d in first
    )
    flags = " ".join(f"--keep-fp32 {shlex.quote(selector)}" for selector in keep_fp32)
    fix = f" To mend {'it' if len(keep_fp32) == 1 else 'them'}: {flags}" if flags else ""
    return f"The runtime first goes wrong at {places}.{fix}"


SENTENCES: dict[str, str | Callable[..., str]] = {
    # The runtime gets the original wrong too.
    "runtime_wrong_in_float32": _wrong_in_float32,
    "search_skipped": "Nothing was searched, since the runtime is wrong on the original too.",
    # The error on runtimes that add in float16.
    "float16_sums": lambda names, error, misses, **_: (
        f"Runtimes that add in float16 ({names}) {_effect(error)}{', which misses your tolerance' * misses}. "
        "To convert for one of them, give it as --target."
    ),
    "open_with": "This holds only if you open the file in {target} with {how}.",
    # The engine lacks the file's arithmetic, so the emulation decides.
    "engine_hides_it": lambda runtime, error, **_: (
        f"{runtime} lacks this file's arithmetic here, and is only {percent(error)} off, so the emulation decides."
    ),
    # A timed model fell back to the CPU.
    "timed_on_cpu": lambda model, **figures: (
        f"in the {model} model, {_ran_on_cpu(**figures)}, so the speed-up means little"
    ),
    "rests_on_reading": "How {target} computes {ops} was read in its sources or manuals, and not measured.",
    "target_not_at_hand": (
        "The file was made for the target {target!r}. To emulate its arithmetic, give its table as --target."
    ),
    # The provider left nodes to the CPU.
    "ran_on_cpu": _ran_on_cpu,
    # The nodes at which the runtime first departs from the emulation.
    "runtime_deviates": _deviates,
    "layers_unseen": "The tensors inside the model could not be compared: {why}",
    "x86_computes_in_float32": (
        "On an x86 CPU, ONNX Runtime computes float16 in float32, so this says nothing of an ARM64 CPU or a GPU."
    ),
    "provider_may_widen": "{runtime} may compute {dtype} in float32, so the file must also hold in the emulation.",
    "software_gpu": "This is a software GPU, so these times say nothing of a real one.",
    "baseline_in_tf32": (
        "The float32 baseline was allowed TF32, which GPUs from compute capability 8.0 use for MatMul and Conv."
    ),
    "baseline_in_float32": "The float32 baseline ran without TF32.",
    "computed_in_float32": "{runtime} computes {dtype} in float32 on the CPU, which hides rounding and overflow",
    "bfloat16_emulated": (
        "this CPU has no bfloat16 instructions, so {runtime} only emulated bfloat16; confirm the error on one that has"
    ),
    "random_numbers": (
        "{runtime} draws other random numbers at {node!r} in each run, which may be the whole difference; the default"
        " engine gives both models the same ones"
    ),
    "target_refuses_result": "{target} takes the original, and refuses the result: {refusal}",
    "no_bfloat16_instructions": "This CPU lacks avx512_bf16 and AMX, so bfloat16 is far slower here than float32.",
    "no_fast_kernels": "{runtime} uses no {dtype} instructions on this CPU: expect no gain.",
    "timed_on_synthetic_inputs": "The inputs were synthetic.",
}
