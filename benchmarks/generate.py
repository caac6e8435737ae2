"""Write a made-up model that is large in one way.

python benchmarks/generate.py chain|fan NODES PATH
python benchmarks/generate.py branches BRANCHES PATH
python benchmarks/generate.py lopsided|layers|decoder LAYERS PATH
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

WIDTH = 4096  # a square weight is then 64 MiB
TABLE_ROWS = 16 * WIDTH


def model(nodes: list[onnx.NodeProto], width: int, weights: list[TensorProto]) -> onnx.ModelProto:
    x = helper.make_tensor_value_info("h0", TensorProto.FLOAT, [1, width])
    y = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, [1, None])
    graph = helper.make_graph(nodes, "generated", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def many_nodes(count: int, *, fan: bool) -> onnx.ModelProto:
    """One node in three stays float32, so that Casts are needed throughout."""
    nodes = []
    for i in range(count):
        op, source = ("MatMul", "Relu", "Atan")[i % 3], f"h{min(i, 1) if fan else i}"
        nodes.append(helper.make_node(op, [source, "w"] if op == "MatMul" else [source], [f"h{i + 1}"], f"n{i}"))
    if fan:
        nodes.append(helper.make_node("Sum", [node.output[0] for node in nodes], ["y"]))
    return model(nodes, 32, [onnx.numpy_helper.from_array(np.eye(32, dtype=np.float32), "w")])


def branches(count: int) -> onnx.ModelProto:
    """Four nodes each, side by side, with weights of their own."""
    rng, nodes, weights = np.random.default_rng(0), [], list[TensorProto]()
    for i in range(count):
        weights += (
            onnx.numpy_helper.from_array(rng.standard_normal((32, 32), np.float32) / 6, f"{w}{i}") for w in "uv"
        )
        nodes += [
            helper.make_node("MatMul", ["h0", f"u{i}"], [f"a{i}"]),
            helper.make_node("Relu", [f"a{i}"], [f"b{i}"]),
            helper.make_node("MatMul", [f"b{i}", f"v{i}"], [f"c{i}"]),
            helper.make_node("Elu", [f"c{i}"], [f"d{i}"]),
        ]
    return model([*nodes, helper.make_node("Concat", [f"d{i}" for i in range(count)], ["y"], axis=1)], 32, weights)


def random_weights(shapes: dict[str, tuple[int, int]], data: Path) -> list[TensorProto]:
    """Writes matrices that keep the size of what they multiply."""
    rng, weights = np.random.default_rng(0), []
    with data.open("wb") as file:
        for name, (rows, columns) in shapes.items():
            tensor = TensorProto(name=name, dims=[rows, columns], data_type=TensorProto.FLOAT)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in (("location", data.name), ("offset", file.tell()), ("length", 4 * rows * columns)):
                tensor.external_data.add(key=key, value=str(value))
            weights.append(tensor)
            for _ in range(rows // 256):
                ((rng.random((256, columns), np.float32) - 0.5) * (12 / rows) ** 0.5).tofile(file)
    return weights


def heavy(columns: list[int], data: Path) -> onnx.ModelProto:
    weights = random_weights({f"w{i}": (WIDTH, count) for i, count in enumerate(columns)}, data)
    nodes = [helper.make_node("MatMul", [f"h{i}", f"w{i}"], [f"h{i + 1}"]) for i in range(len(columns))]
    return model(nodes, WIDTH, weights)


_LAYER = """
    a@ = RMSNormalization (h@, ones)  q@ = MatMul (a@, wq@)  k@ = MatMul (a@, wk@)  v@ = MatMul (a@, wv@)
    c@, present_key_@, present_value_@ = Attention <q_num_heads = 32, kv_num_heads = 32, is_causal = 1>
        (q@, k@, v@, "", past_key_@, past_value_@)
    o@ = MatMul (c@, wo@)  r@ = Add (h@, o@)  n@ = RMSNormalization (r@, ones)
    g@ = MatMul (n@, wg@)  s@ = Sigmoid (g@)  t@ = Mul (g@, s@)  u@ = MatMul (n@, wu@)  m@ = Mul (t@, u@)
    d@ = MatMul (m@, wd@)  h# = Add (r@, d@)
"""


def decoder(layers: int, data: Path) -> onnx.ModelProto:
    """A Llama of random weights, with its cache: 67 million for each layer, and 131 million more."""
    width, inner, words = 2048, 8192, 32_000
    caches = [f"{part}_{i}" for i in range(layers) for part in ("key", "value")]
    made = onnx.parser.parse_model(f"""<ir_version: 11, opset_import: ["": 23]> generated (
        int64[batch, sequence] input_ids, {", ".join(f"float[batch, 32, past, 64] past_{name}" for name in caches)}
    ) => (
        float[batch, sequence, {words}] logits, {", ".join(f"float[batch, 32, all, 64] present_{n}" for n in caches)}
    ) {{
        h0 = Gather (table, input_ids)
        {"".join(_LAYER.replace("@", str(i)).replace("#", str(i + 1)) for i in range(layers))}
        last = RMSNormalization (h{layers}, ones)  logits = MatMul (last, head)
    }}""")
    shapes = dict.fromkeys("qkvo", (width, width)) | dict.fromkeys("gu", (width, inner)) | {"d": (inner, width)}
    every = {f"w{name}{i}": shape for i in range(layers) for name, shape in shapes.items()}
    made.graph.initializer.extend(random_weights({"table": (words, width), **every, "head": (width, words)}, data))
    made.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(width, np.float32), "ones"))
    return made


def main(kind: str, count: int, path: Path) -> None:
    if kind in {"chain", "fan"}:
        made = many_nodes(count, fan=kind == "fan")
    elif kind == "decoder":
        made = decoder(count, path.with_suffix(".data"))
    elif kind == "branches":
        made = branches(count)
    else:
        made = heavy([WIDTH] * count + [TABLE_ROWS] * (kind == "lopsided"), path.with_suffix(".data"))
    path.write_bytes(made.SerializeToString())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
