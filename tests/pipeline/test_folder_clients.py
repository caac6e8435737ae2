"""What a folder's clients look for: the names of files, and entries in their configuration."""

import json
import shlex

import numpy as np
import onnx
import pytest
from decoders import decoder
from folders import files, folder_of
from helpers import assert_refused, cli, mlp, parse, randn, saved, weight

import bf16conv

HALF = ("--dtype", "float16")


def split(path, *locations, model=None):
    """Saves a model with one weight in each of these files."""
    model = model or mlp()
    for tensor, location in zip(model.graph.initializer, locations, strict=True):
        (file := path.parent / location).parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as data:
            onnx.external_data_helper.set_external_data(tensor, location, data.tell(), len(tensor.raw_data))
            data.write(tensor.raw_data)
        tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    return path


def locations(path):
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    return [entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"]


def weights(model):
    return [tensor.raw_data for tensor in model.graph.initializer]


def quantized():
    text = "(float[N, 32] x) => (float[N, 32] y) { w = DequantizeLinear (q, s)  y = MatMul (x, w) }"
    return parse(text, q=(weight(32, 32) * 100).astype(np.int8), s=np.float32(0.01))


def foreign_half():
    text = "(float[N, 32] x) => (float[N, 32] y) { f = Cast <to = 1> (w)  y = MatMul (x, f) }"
    return parse(text, w=weight(32, 32).astype(np.float16))


def said(report):
    return {each["code"]: each["figures"] for each in json.loads(report.read_text())["diagnostics"]}


@pytest.mark.parametrize(
    "names",
    [["model.onnx_data"] * 2, ["weights.pb"] * 2, ["model.onnx_data", "model.onnx_data_1"], ["w/1", "w/2"]],
)
def test_data_files_keep_their_names(names, tmp_path):
    split(tmp_path / "a" / "unet" / "model.onnx", *names)
    for _ in range(2):
        assert cli("convert", tmp_path / "a", "-o", out := tmp_path / "out").exit_code == 0
    assert locations(out / "unet" / "model.onnx") == names
    assert set(files(out / "unet")) == {"model.onnx", *names}
    assert weights(onnx.load(out / "unet" / "model.onnx")) == weights(bf16conv.convert(mlp()).model)


def test_a_data_file_that_is_shared_or_taken_gives_way_to_a_free_name(tmp_path):
    source = folder_of(tmp_path / "a", {"c.onnx": mlp(), "c.onnx_data": "unread"})
    for name in ("a.onnx", "b.onnx"):
        split(source / name, "b.onnx_data", "b.onnx_data")
    assert cli("convert", source, "-o", out := tmp_path / "out", "--external-data").exit_code == 0
    assert [locations(out / f"{name}.onnx")[0] for name in "abc"] == ["a.onnx_data", "b.onnx_data", "c.onnx_data_1"]
    assert (out / "c.onnx_data").read_text() == "unread"
    assert cli("diff", source, out, "--tolerance", "1%").exit_code == 0


def test_variants_are_copied_with_their_data_and_other_models_are_converted(tmp_path):
    variants = {"int8/model.onnx": quantized(), "onnx/model_fp16.onnx": foreign_half()}
    others = {"onnx/model.onnx": mlp(), "onnx/model_O1.onnx": mlp(), "onnx/vocoder_fp16.onnx": foreign_half()}
    source = folder_of(tmp_path / "a", variants | others)
    split(source / "onnx" / "model_quantized.onnx", "q.bin", "q.bin", model=quantized())
    copied = [*variants, "onnx/model_quantized.onnx"]
    done = cli("convert", source, "-o", out := tmp_path / "out", "--json", report := tmp_path / "r.json")
    assert {name for name, content in files(source).items() if files(out)[name] == content} == {*copied, "onnx/q.bin"}
    assert f"was converted: {', '.join(copied)}\n" in done.stdout
    assert cli("diff", source, out, "--json", report).exit_code == 0
    assert said(report) == {"variants_not_compared": {"files": copied}}
    saved(mlp(), out / copied[0])
    assert f"FAILED     {copied[0]}" in cli("diff", source, out).stdout


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], []),
        (["weights.pb", "more.pb"], ["model_fp16.onnx_data"] * 2),
        (["model.onnx_data", "model.onnx_data_1"], ["model_fp16.onnx_data", "model_fp16.onnx_data_1"]),
    ],
)
def test_beside_adds_its_files_and_changes_no_other(before, after, tmp_path):
    entries = {"onnx/model.onnx": mlp(), "onnx/model_q8.onnx": quantized(), "model.safetensors": "kept"}
    source = folder_of(tmp_path / "a", entries)
    if before:
        split(source / "onnx" / "model.onnx", *before)
    earlier = files(source)
    for _ in range(2):
        done = cli("convert", source, "--beside", *HALF)
        assert (done.exit_code, done.stdout.splitlines()[1].split()[:2]) == (0, ["PASSED", "onnx/model_fp16.onnx"])
    assert "in 16 bits already: onnx/model_q8.onnx\n" in done.stdout
    assert files(source).items() >= earlier.items()
    assert files(source).keys() - earlier.keys() == {f"onnx/{name}" for name in ("model_fp16.onnx", *after)}
    assert locations(source / "onnx" / "model_fp16.onnx") == after
    assert cli("convert", source / "onnx" / "model.onnx", "--beside", *HALF, "--single-file").exit_code == 0
    assert cli("convert", source, "--beside", "--single-file").exit_code == 0
    assert files(source).keys() - earlier.keys() == {"onnx/model_fp16.onnx", "onnx/model_bf16.onnx"}


@pytest.mark.parametrize(
    ("entries", "flags", "cause"),
    [
        ({"m_fp16.onnx": foreign_half()}, (), "would be lost"),
        ({"m_fp16.onnx_data": "theirs"}, ("--external-data",), "would be lost"),
        ({"m_fp16.onnx": mlp()}, (), "overwrite the input"),
        ({"m.onnx": quantized()}, (), "needs a float32 model"),
        ({"z.onnx": parse("(float[2] z) => (float[2] y) { y = Relu (z) }")}, ("--data", "../x.npz"), "'z'"),
        ({"config.json": "{}"}, ("--json", "config.json"), "overwrite the input"),
        ({}, ("--json", "m_fp16.onnx"), "two outputs"),
        ({}, ("-o", "../out"), "cannot go with -o"),
    ],
)
def test_a_refused_beside_changes_nothing(entries, flags, cause, tmp_path, monkeypatch):
    np.savez(tmp_path / "x.npz", x=randn(2, 32))
    monkeypatch.chdir(source := folder_of(tmp_path / "a", {"m.onnx": mlp()} | entries))
    before = files(source)
    assert_refused(cli("convert", ".", "--beside", *HALF, *flags), cause)
    assert files(source) == before


@pytest.mark.parametrize(
    ("entry", "flags", "asked"),
    [
        ({"model.onnx": 2}, ("--beside", *HALF), ("model_fp16.onnx", 2)),
        (True, ("--beside", *HALF), ("model_fp16.onnx", 2)),
        ({"model": 2}, ("--beside", *HALF), None),
        ({"model": 2, "model_fp16.onnx": 1}, ("--beside", *HALF), ("model_fp16.onnx", 2)),
        ({"model.onnx": 2}, ("--beside", *HALF, "--single-file"), None),
        ({"model.onnx": 2}, ("--beside",), None),
        ({"model.onnx": 2}, (), None),
        ({"model.onnx": 2}, ("--single-file",), ("model.onnx", 0)),
    ],
)
def test_transformers_js_is_told_how_many_data_files_to_fetch(entry, flags, asked, tmp_path):
    config = json.dumps({"transformers.js_config": {"use_external_data_format": entry}})
    source = folder_of(tmp_path / "a", {"config.json": config})
    split(source / "onnx" / "model.onnx", "model.onnx_data", "model.onnx_data_1")
    done = cli("convert", source, *flags, "--no-verify", "--json", tmp_path / "r.json")
    found = said(tmp_path / "r.json").get("external_data_entry")
    assert (found and (found["model"], found["count"])) == asked
    assert not asked or f'"use_external_data_format": {{"{asked[0]}": {asked[1]}}}' in done.stdout


TRITON = """name: "net"  # name: "x" data_type: TYPE_FP32
input [
  {
    data_type: TYPE_FP32
    reshape: { shape: [ 32 ] }
    name: "x"
  }
]
output [ { name: "y", data_type: TYPE_FP32, dims: [ 32 ] } ]
model_warmup [ { name: "first" inputs { key: "x" value: {
  data_type: TYPE_FP32 zero_data: true } } } ]
"""


@pytest.mark.parametrize("place", ["1/model.onnx", "1/model.onnx/model.onnx"])
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--narrow-all-io",), "TYPE_BF16 in place of TYPE_FP32 on line(s) 4, 9, 11"),
        (("--narrow-io", "y", *HALF), "TYPE_FP16 in place of TYPE_FP32 on line(s) 9"),
        ((), None),
    ],
)
def test_tritons_lines_to_change_are_named(place, flags, words, tmp_path):
    source = folder_of(tmp_path / "a", {f"net/{place}": mlp(), "net/config.pbtxt": TRITON})
    done = cli("convert", source, "-o", out := tmp_path / "out", *flags)
    assert f"{words} of {out}/net/config.pbtxt" in done.stdout if words else "Triton" not in done.stdout
    assert (out / "net" / "config.pbtxt").read_text() == TRITON


def test_the_flags_offered_for_genai_end_the_casts_around_its_cache(tmp_path):
    names = {
        side: {f"{role}_{kind}_names": f"{stem}.%d.{kind}" for kind in ("key", "value")}
        for side, role, stem in (("inputs", "past", "past_key_values"), ("outputs", "present", "present"))
    }
    config = json.dumps({"model": {"decoder": names}})
    source = folder_of(tmp_path / "a", {"model.onnx": decoder(), "genai_config.json": config})
    (offer,) = (line for line in cli("convert", source, *HALF).stdout.splitlines() if "genai" in line)
    done = cli("convert", source, *HALF, *shlex.split(offer.partition(" add ")[2]))
    assert (done.exit_code, "genai" in done.stdout) == (0, False)
    graph = onnx.load(tmp_path / "a.fp16" / "model.onnx").graph
    cache = [each for each in (*graph.input, *graph.output) if each.name.startswith(("past", "present"))]
    assert {each.type.tensor_type.elem_type for each in cache} == {onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize("text", ["", "[]", '{"model": 1, "transformers.js_config": []}', "} } {"])
def test_a_configuration_that_makes_no_sense_is_only_copied(text, tmp_path):
    configs = dict.fromkeys(("config.json", "config.pbtxt", "onnx/genai_config.json"), text)
    source = folder_of(tmp_path / "a", {"onnx/model.onnx": mlp()} | configs)
    assert cli("convert", source, "--narrow-all-io", "--json", tmp_path / "r.json").exit_code == 0
    assert not said(tmp_path / "r.json")


def test_beside_names_an_int4_models_result_as_the_hub_does_and_keeps_the_hubs_own(tmp_path):
    source = folder_of(tmp_path / "a", {"onnx/model.onnx": mlp(), "onnx/model_q4.onnx": quantized()})
    for given in (source / "onnx" / "model_q4.onnx", source, source):
        assert cli("convert", given, "--beside", *HALF).exit_code == 0
    assert set(files(source / "onnx")) == {f"model{end}.onnx" for end in ("", "_fp16", "_q4", "_q4f16")}
    theirs = saved(foreign_half(), source / "onnx" / "model_q4f16.onnx").read_bytes()
    assert cli("convert", source, "--beside", *HALF).exit_code == 0
    assert files(source)["onnx/model_q4f16.onnx"] == theirs


@pytest.mark.parametrize(
    ("entry", "name", "flags", "result", "is_narrow"),
    [
        ({"fp16": "float16"}, "model", HALF, "model_fp16", True),
        ("float16", "model", HALF, "model_fp16", True),
        ({"q4f16": "float16"}, "model_q4", HALF, "model_q4f16", True),
        ({"q4f16": "float16"}, "model", HALF, "model_fp16", False),
        ("float16", "model", (), "model_bf16", False),
    ],
)
def test_the_cache_has_the_type_that_transformers_js_is_told(entry, name, flags, result, is_narrow, tmp_path):
    config = json.dumps({"transformers.js_config": {"kv_cache_dtype": entry}})
    source = folder_of(tmp_path / "a", {"config.json": config, f"onnx/{name}.onnx": decoder()})
    assert cli("convert", source, "--beside", *flags, "--json", tmp_path / "r.json").exit_code == 0
    graph = onnx.load(source / "onnx" / f"{result}.onnx").graph
    narrow = [each.name for each in (*graph.input, *graph.output) if each.type.tensor_type.elem_type not in {1, 7}]
    assert narrow == ["past_key_values.0.key", "present.0.key"] * is_narrow
    assert list(said(tmp_path / "r.json")) == ["cache_as_configured"] * is_narrow


@pytest.mark.parametrize(
    ("providers", "flags", "target", "dtype"),
    [
        ([], (), "ort-cpu", "bfloat16"),
        ([{"WebGPU": {}}], (), "ort-webgpu", "float16"),
        ([{"dml": {}}], (), None, "bfloat16"),
        ([], HALF, None, "float16"),
    ],
)
def test_genais_provider_is_the_target_unless_the_user_chooses(providers, flags, target, dtype, tmp_path):
    config = json.dumps({"model": {"decoder": {"session_options": {"provider_options": providers}}}})
    source = folder_of(tmp_path / "a", {"model.onnx": mlp(), "genai_config.json": config})
    cli("convert", source, "-o", out := tmp_path / "out", *flags, "--no-verify", "--json", tmp_path / "r.json")
    made = {entry.key: entry.value for entry in onnx.load(out / "model.onnx").metadata_props}
    assert (said(tmp_path / "r.json").get("target_as_configured", {}).get("target"), made["bf16conv.dtype"]) == (
        target,
        dtype,
    )
    assert not target or made["bf16conv.target"] == target
