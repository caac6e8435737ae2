"""Says, from the target tables, on which runtimes a model should load."""

from bf16conv.model.graph import Model
from bf16conv.plan.legality import kernel_types
from bf16conv.rulebook.targets import Target


def what_stops(model: Model, target: Target) -> str | None:
    """The first thing in the model that the runtime lacks, or None if it should load."""
    if model.opset > target.max_opset:
        return f"opset {model.opset}"
    seen = set()
    for node in model.graph.walk():
        key = (node.kind, *(value and value.type for value in (*node.inputs, *node.outputs)))
        if node.kind == "Constant" or key in seen:
            continue
        seen.add(key)
        signature = model.signature(node)
        types = kernel_types(node, signature) if signature else {}
        since = signature.since if signature else 1
        if not target.runs(node.kind, since, types):
            widened = target.runs(node.kind, since, dict.fromkeys(types, "float"))
            return f"bfloat16 {node.op}" if widened else node.op
        floats = {value.type for value in node.inputs if value and value.is_real}
        if node.kind in target.one_type and len(floats) > 1:
            return f"{node.op} of mixed types"
    return None
