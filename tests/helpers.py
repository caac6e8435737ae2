"""What the tests share: models from text, an independent float32 run, and the checks that every conversion gets."""

from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from click.testing import CliRunner
from onnx import numpy_helper

import bf16conv
from bf16conv.cli import main

ANY = Path(__file__).with_name("any_runtime.json")  # a target that has every kernel
ENGINES = ("numpy", "onnxruntime")
DOMAINS = {"com.microsoft": 1, "ai.onnx.ml": 3, "ai.onnx.converters.tensorflow": 1, "custom": 1, "local": 1}


def randn(*shape, seed=0, scale=1.0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape) * scale, np.float32)


def weight(*shape, seed=0):
    return randn(*shape, seed=seed + 1000, scale=shape[0] ** -0.5)


def sigmoid(x):
    return np.float32(1 / (1 + np.exp(-x)))


def parse(text, opset=17, ir=10, **initializers):
    imports = "".join(f', "{domain}": {version}' for domain, version in DOMAINS.items() if f"{domain}." in text)
    model = onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}{imports}]> test {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in initializers.items())
    return model


def mlp(opset=17):
    text = """(float[N, 32] x) => (float[N, 32] y) {
        [first] a = MatMul (x, w1)
        [relu] b = Relu (a)
        [second] y = MatMul (b, w2)
    }"""
    return parse(text, opset, w1=weight(32, 32), w2=weight(32, 32, seed=1))


def between_matmuls(body, opset=17, **initializers):
    """`body` reads `a` and makes `b`, both [4, 32]."""
    text = f"(float[4, 32] x) => (float[4, 32] y) {{ a = MatMul (x, w1) \n {body} \n y = MatMul (b, w2) }}"
    return parse(text, opset, w1=weight(32, 32), w2=weight(32, 32, seed=1), **initializers)


def session(model, *, optimised=False):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def plain_run(model, feed, **options):
    """ONNX Runtime alone, with none of bf16conv."""
    return dict(zip((o.name for o in model.graph.output), session(model, **options).run(None, feed), strict=True))


def rel_l2(expected, actual):
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual).astype(np.float64)
    assert expected.shape == actual.shape
    return float(np.linalg.norm(expected - actual) / (np.linalg.norm(expected) or 1))


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def ops(model):
    return Counter(node.op_type for graph in graphs(model.graph) for node in graph.node)


def stored_types(model):
    tensors = (tensor for graph in graphs(model.graph) for tensor in graph.initializer)
    return {tensor.name: onnx.TensorProto.DataType.Name(tensor.data_type).lower() for tensor in tensors}


def interface(model):
    constants = {tensor.name for tensor in model.graph.initializer} if model.ir_version < 4 else set()
    infos = (*model.graph.input, *model.graph.output)
    return [
        (i.name, i.type.WhichOneof("value"), i.type.tensor_type.elem_type) for i in infos if i.name not in constants
    ]


def convert(model, *, checker=True, **options):
    """Converts, and holds the result to what is true of every conversion."""
    before = model.SerializeToString()
    result = bf16conv.convert(model, **options)
    assert model.SerializeToString() == before
    if checker:
        onnx.checker.check_model(result.model, full_check=True)
    if not options.get("narrow_all_io"):
        assert interface(result.model) == interface(model)
    assert bf16conv.convert(result.model, **options).model == result.model
    return result


def assert_close(model, result, feed, tolerance=0.02, engines=ENGINES):
    expected = plain_run(model, feed)
    for engine in engines:
        actual = bf16conv.run(result.model, feed, engine=engine)
        for name in expected:
            assert rel_l2(expected[name], actual[name]) <= tolerance, (engine, name)


def compared(first, second, name="y", **options):
    """A report on two models whose outputs are the given batches."""
    first, second = ([np.asarray(batch) for batch in side] for side in (first, second))
    kind = {"f": "float", "i": "int64", "b": "bool", "U": "string"}[first[0].dtype.kind]
    models = [parse(f"({kind}[] a, {kind}[] b) => ({kind}[] {name}) {{ {name} = Identity ({x}) }}") for x in "ab"]
    return bf16conv.diff(*models, data=[{"a": a, "b": b} for a, b in zip(first, second, strict=True)], **options)


def rounded(array):
    return np.asarray(array).astype(ml_dtypes.bfloat16).astype(np.float32)


def carelessly(model):
    """Every tensor in bfloat16, with new names and no saturation, as a simple converter would do it."""
    out = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in out.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            array = onnx.numpy_helper.to_array(tensor).astype(ml_dtypes.bfloat16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    for info in (*out.graph.input, *out.graph.output):
        info.type.tensor_type.elem_type = onnx.TensorProto.BFLOAT16
    kept = {info.name for info in (*out.graph.input, *out.graph.output, *out.graph.initializer)}
    for node in out.graph.node:
        node.name = ""
        for names in (node.input, node.output):
            names[:] = [name if name in kept else f"{name}.16" for name in names]
    return out


def precisions(result):
    return {node: decision.precision for node, decision in result.plan.nodes.items()}


def saved(model, path, **options):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    onnx.save(copy, path, **options)
    return path


def cli(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def assert_refused(done, *words):
    assert done.exit_code == 2, done.output
    assert not done.stdout
    assert len(done.stderr.splitlines()) <= 2
    assert all(str(word) in done.stderr for word in words), done.stderr
