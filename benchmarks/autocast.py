"""The table of our presets beside PyTorch, under torch.autocast and with the whole model cast to bfloat16."""

import json

from workbench import BF16CONV, HERE, Rows, Workbench, call

_MODELS = ("e5_small", "distilgpt2")
_PRESETS = ("balanced", "autocast")


def autocast(bench: Workbench) -> Rows:
    """Each error is against float32 in the same framework, on the same batches."""
    yield "Model", *(f"--preset {name}" for name in _PRESETS), "torch.autocast", ".to(torch.bfloat16)"
    for name in _MODELS:
        model = bench.model(name)
        ours = []
        for preset in _PRESETS:
            made = bench.report(*bench.convert(model, "--preset", preset)[len(BF16CONV) :])["conversion"]
            ours.append(f"{bench.error(model)}, with {made['narrow_share']:.0%} of the multiply-adds")
        theirs = json.loads(call(bench.python("builder"), HERE / "torch_errors.py", name, model.parent / "test"))
        yield name, *ours, *(f"{error:.2%}" for error in theirs)
