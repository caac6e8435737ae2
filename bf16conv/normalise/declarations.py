"""Corrects declared shapes that contradict the graph. Runtimes tolerate them; checkers and compilers do not."""

import onnx

from bf16conv.model.graph import Model
from bf16conv.model.shapes import Shape, declared_shape, infer_shapes


def correct_shapes(model: Model) -> list[str]:
    """Changes the model's declarations, and returns a note for each output that it corrected."""
    shapes, notes = infer_shapes(model), []
    inputs = {value for scope in model.graph.scopes() for value in scope.inputs}
    for value, inferred in shapes.items():
        declared = declared_shape(value.info)
        if value in inputs or not value.info or declared is None or _agree(declared, inferred):
            continue
        info = onnx.ValueInfoProto()
        info.CopyFrom(value.info)
        dims = info.type.tensor_type.shape.dim
        if len(dims) != len(inferred):
            del dims[:]
            dims.extend(onnx.TensorShapeProto.Dimension() for _ in inferred)
        for dim, size in zip(dims, inferred, strict=True):
            if size is not None:
                dim.dim_value = size
        value.info = info
        if value in model.graph.outputs:
            was, now = _spelt(declared), _spelt(declared_shape(info) or ())
            notes.append(f"The output {value.name!r} was declared as {was}; its shape is {now}, and now says so.")
    return notes


def _agree(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(
        None in pair or pair[0] == pair[1] for pair in zip(first, second, strict=True)
    )


def _spelt(shape: Shape) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
