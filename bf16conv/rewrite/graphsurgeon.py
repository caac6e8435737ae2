"""Takes a model from onnx-graphsurgeon."""

import onnx

from bf16conv.errors import Error, brief


def exported(graph: object) -> onnx.ModelProto:
    """The Graph as a proto, leaving it as it is."""
    import onnx_graphsurgeon

    if not isinstance(graph, onnx_graphsurgeon.Graph):
        raise Error(f"a model is a path, an onnx.ModelProto or a graphsurgeon Graph, not {type(graph).__name__}")
    try:
        proto: onnx.ModelProto = onnx_graphsurgeon.export_onnx(graph)
    except onnx_graphsurgeon.OnnxGraphSurgeonException as error:
        raise Error(f"the graphsurgeon Graph cannot be exported: {brief(error)}") from error
    return proto
