"""Synthetic values for inputs that only some values suit: ratios, sizes, grids and categories."""

import numpy as np
import pytest
from helpers import cli, parse, randn, saved, weight

import bf16conv


def made_up(model):
    """The batch of a passing check with no data, and the outputs."""
    seen = []
    report = bf16conv.diff(model, model, metric=lambda outputs, batch: seen.append((batch, outputs)) or 0.0)
    assert report.passed
    return seen[0]


PICTURE = "float[batch, 3, height, width] x"
LEAD = "lead = Shape <end = 2> (x)  sides = Shape <start = 2> (x)"
RESIZE = "whole = Cast <to = 7> (wanted)  sizes = Concat <axis = 0> (lead, whole)  y = Resize (x, , , sizes)"


@pytest.mark.parametrize(
    ("given", "body", "side"),
    [
        ("float[1] s", "scales = Concat <axis = 0> (ones, s, s)  y = Resize (x, , scales)", 32),
        ("float[4] s", "y = Resize (x, , s)", 32),
        ("float s", f"{LEAD}  f = Cast <to = 1> (sides)  wanted = Mul (f, s)  {RESIZE}", 32),
        ("float[2] s", f"{LEAD}  wanted = Floor (s)  {RESIZE}", 64),
        ("int64[2] s", f"{LEAD}  wanted = Identity (s)  {RESIZE}", 64),
        (
            "float[2] s",
            f"{LEAD}  f = Cast <to = 1> (sides)  r = Div (s, f)  c = Concat <axis = 0> (ones, r)  y = Resize (x, , c)",
            64,
        ),
    ],
)
def test_a_ratio_or_a_size_gives_a_picture_of_real_size(given, body, side):
    model = parse(f"({PICTURE}, {given}) => (float[] y) {{ {body} }}", ones=np.ones(2, np.float32))
    assert made_up(model)[1]["y"].shape[2:] == (side, side)


def test_a_state_that_is_expanded_starts_with_axes_of_one():
    text = f"""({PICTURE}, float[batch, channels, height, width] state) => (float[] y) {{
        small = Conv <strides = [2, 2]> (x, w)  shape = Shape (small)  wide = Expand (state, shape)
        y = Add (small, wide) }}"""
    batch, _ = made_up(parse(text, w=randn(5, 3, 2, 2)))
    assert (batch["x"].shape, batch["state"].shape) == ((2, 3, 64, 64), (1, 1, 1, 1))


def patches(grid, last):
    text = f"""(float[patches, 32] pixels, int64[{grid}] grid) => (float[] y) {{
        e = MatMul (pixels, w)  row = Reshape (grid, flat)  shape = Concat <axis = 0> (row, last)
        y = Reshape (e, shape) }}"""
    return parse(text, w=weight(32, 32), flat=np.array([-1]), last=np.array([last]))


@pytest.mark.parametrize("grid", ["1, 3", "images, 3", "2"])
def test_a_grid_has_as_many_cells_as_there_are_patches(grid):
    batch, _ = made_up(patches(grid, 32))
    assert batch["grid"].prod() == len(batch["pixels"]) == 64


def test_with_no_valid_input_the_inputs_and_the_node_are_named(tmp_path):
    said = cli("convert", saved(patches("1, 3", 37), tmp_path / "m.onnx")).stdout
    assert all(word in said for word in ("UNVERIFIED", "'grid' of shape [1, 3]", "node 'y' (Reshape)"))


def test_each_column_gets_the_categories_of_its_own_encoder():
    text = """(string[N, 1] city, string[N, 1] size, int64[N] year) => (float[] a, float[] b, float[] c) {
        both = Concat <axis = 1> (city, size)
        first = Gather <axis = 1> (both, zero)  second = ai.onnx.ml.ArrayFeatureExtractor (both, one)
        a = ai.onnx.ml.OneHotEncoder <cats_strings = ["Köln", "Oslo"], zeros = 0> (first)
        b = ai.onnx.ml.LabelEncoder <keys_strings = ["S", "M", "L"], values_floats = [1.0, 2.0, 3.0]> (second)
        c = ai.onnx.ml.OneHotEncoder <cats_int64s = [1990, 2020], zeros = 0> (year) }"""
    model = parse(text, zero=np.array([0]), one=np.array([1]))
    batch = {}
    bf16conv.diff(model, model, dims={"N": 40}, metric=lambda outputs, given: batch.update(given) or 0.0)
    assert [set(batch[name].flat) for name in batch] == [{"Köln", "Oslo"}, {"S", "M", "L"}, {1990, 2020}]
