"""Decoders with a key-value cache: the model fills its own cache, from a prompt alone."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from decoders import PROMPT, decoder, merged
from helpers import assert_refused, cli, mlp, plain_run, randn, rel_l2, saved

import bf16conv

SPELLINGS = [
    ("past_key_values.0.key", "present.0.key"),
    ("past_key_values.0.key", "present_key_values.0.key"),
    ("past_key_0", "present_key_0"),
    ("past_0", "present_0"),
    ("k_cache_in", "k_cache_out"),
    ("in_cache_key_0", "out_cache_key_0"),
    ("history", "longer"),
]


@pytest.mark.parametrize(("past", "present"), SPELLINGS)
def test_a_cache_is_filled_by_the_model_with_no_data(past, present):
    hidden = {} if past == "history" else {"result": "PRESENT = Relu (joined)"}  # so only the names tell
    model = decoder(past, present, **hidden)
    report = bf16conv.diff(model, bf16conv.convert(model)).to_dict()
    assert (report["verdict"], len(report["steps"]), report["generation"]) == ("pass", 4, None)


def test_generation_follows_the_originals_greedy_tokens():
    model, fed = decoder(), []

    def spy(ids):
        fed.append(ids.copy())
        return ids

    spied = decoder(tokens="ids = custom.Spy (input_ids)")
    report = bf16conv.diff(model, spied, data={"input_ids": PROMPT}, generate=6, kernels={"custom::Spy": spy})
    tokens = PROMPT
    for _ in range(5):  # the whole sequence again, with no cache
        feed = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "position_ids": np.arange(tokens.size)[None],
            "past_key_values.0.key": np.zeros((1, 1, 0, 32), np.float32),
        }
        tokens = np.append(tokens, plain_run(model, feed)["logits"][0, -1].argmax())[None]
    assert np.concatenate(fed, 1).tolist() == tokens.tolist()
    generation = report.to_dict()["generation"]
    assert (generation["tokens"], generation["agreeing"], generation["first_difference"]) == (6, 6, None)


def test_other_tokens_are_counted_and_can_gate():
    model, other = decoder(), decoder(head_seed=9)
    options = {"data": {"input_ids": PROMPT[0].tolist()}, "generate": 8}
    report = bf16conv.diff(model, other, metric="disagreement", tolerance=0.1, **options)
    generation = report.to_dict()["generation"]
    assert generation["agreeing"] < 3
    assert generation["kl"] > 0.1
    assert generation["first_difference"] == 1
    assert report.verdict == "fail"
    assert "next tokens agree" in report.findings[0]
    assert bf16conv.diff(model, other, metric="kl", tolerance=2 * generation["kl"], **options).passed
    assert not bf16conv.diff(model, other, metric="kl", tolerance=generation["kl"] / 2, **options).passed
    assert "next tokens agree" in bf16conv.diff(model, other, tolerance=100, **options).findings[0]


def test_tuning_on_the_divergence():
    options = {"data": [{"input_ids": np.roll(PROMPT, i)} for i in range(4)], "generate": 4, "metric": "kl"}
    plain = bf16conv.diff(decoder(), bf16conv.convert(decoder()), tolerance=1, **options).to_dict()["generation"]["kl"]
    tuned = bf16conv.tune(decoder(), tolerance=plain / 2, **options)
    assert tuned.passed
    assert tuned.report.to_dict()["generation"]["kl"] <= plain / 2


@pytest.mark.parametrize(
    "damage",
    [
        "PRESENT = Concat <axis = 2> (new, PAST)",
        "faded = Mul (PAST, most)  PRESENT = Concat <axis = 2> (faded, new)",
        # Only a step's single entry is wrong, beside a long and sound past.
        "n = Shape <start = 2, end = 3> (new)  many = Greater (n, one)  gain = Cast <to = 1> (many) "
        "lost = Mul (new, gain)  PRESENT = Concat <axis = 2> (PAST, lost)",
    ],
)
def test_a_decoder_that_only_extends_its_cache_wrongly_fails(damage):
    prompt = np.random.default_rng(0).integers(0, 50, (1, 100))
    report = bf16conv.diff(decoder(), decoder(result=damage), data={"input_ids": prompt})
    assert report.verdict == "fail"
    assert "cache" in " ".join(report.findings)


def test_a_merged_decoder_takes_both_branches_and_keeps_its_cross_attention_cache():
    report = bf16conv.diff(merged(), bf16conv.convert(merged())).to_dict()
    assert (report["verdict"], report["never_ran"], len(report["steps"])) == ("pass", 0, 4)
    assert bf16conv.diff(merged(), merged(later="Sub")).verdict == "fail"


def test_a_runtime_is_asked_to_build_for_a_filled_cache(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("bf16conv.pipeline.load_check._try", lambda runtime, path, feed, worker: asked.append(feed))
    cli("convert", saved(merged(), tmp_path / "m.onnx"), "--target", "ort-cpu")
    frames = asked[0]["encoder_hidden_states"].shape[1]
    assert asked[0]["past_key_values.0.encoder.key"].shape[2] == frames > 0


def test_a_model_that_takes_one_token_is_fed_the_prompt_token_by_token():
    options = {"data": {"input_ids": PROMPT}, "generate": 3}
    report = bf16conv.diff(decoder(length="1"), decoder(length="1"), **options).to_dict()
    assert (len(report["steps"]), report["generation"]["tokens"]) == (PROMPT.size + 2, 3)


def test_steps_that_nobody_asked_for_stop_at_the_longest_sequence():
    data = {"input_ids": np.ones((1, 127), np.int64)}
    assert len(bf16conv.diff(decoder(), decoder(), data=data).to_dict()["steps"]) == 2
    with pytest.raises(bf16conv.Error, match="step 3"):
        bf16conv.diff(decoder(), decoder(), data=data, generate=4)


def test_a_given_cache_is_run_once_as_it_is():
    feed = {"input_ids": PROMPT, "past_key_values.0.key": randn(1, 1, 3, 32)}
    report = bf16conv.diff(decoder(), decoder(), data=feed)
    assert (report.to_dict()["steps"], report.outputs[1].elements) == ([], (3 + PROMPT.size) * 32)


def test_a_past_sized_by_hand_lengthens_the_prompt():
    report = bf16conv.diff(decoder(), decoder(), shapes={"past*": [1, 1, 20, 32], "input_ids": [1, 1]})
    assert report.outputs[1].elements == (21 + 22 + 23 + 24) * 32


def test_narrow_io_halves_the_cache_and_leaves_the_logits(tmp_path):
    source, out = saved(decoder(), tmp_path / "m.onnx"), tmp_path / "out.onnx"
    np.savez(tmp_path / "p.npz", input_ids=PROMPT)
    flags = ["--narrow-io", "past*", "--narrow-io", "present*", "--generate", 8, "--data", tmp_path / "p.npz"]
    done = cli("convert", source, "-o", out, *flags, "--json", tmp_path / "r.json")
    assert "8 of 8 next tokens agree" in done.stdout
    assert json.loads((tmp_path / "r.json").read_text())["generation"]["agreeing"] == 8
    graph = onnx.load(out).graph
    assert [info.type.tensor_type.elem_type for info in (graph.input[-1], *graph.output)] == [16, 1, 16]
    makers = {name: node for node in graph.node for name in node.output}
    assert makers[makers["present.0.key"].input[0]].input[0] == "past_key_values.0.key"
    assert_refused(cli("convert", source, "--narrow-io", "pats*"), "--narrow-io", "pats*")


def test_generation_needs_a_decoder(tmp_path):
    source = saved(mlp(), tmp_path / "m.onnx")
    assert_refused(cli("diff", source, source, "--generate", 4), "--generate", "no decoder")
    assert_refused(cli("diff", source, source, "--metric", "kl"), "--generate")


def test_a_session_steps_on_its_own_cache():
    session = bf16conv.Session(bf16conv.convert(decoder(), narrow_io=["past*", "present*"]))
    feed = {"input_ids": PROMPT, "attention_mask": np.ones_like(PROMPT), "position_ids": np.arange(PROMPT.size)[None]}
    whole = plain_run(decoder(), feed | {"past_key_values.0.key": np.zeros((1, 1, 0, 32), np.float32)})["logits"]
    cache = np.zeros((1, 1, 0, 32), np.float32)
    for i in range(PROMPT.size):
        step = {name: array[:, i : i + 1] for name, array in feed.items()} | {
            "attention_mask": np.ones((1, i + 1), int)
        }
        outputs = session.run(step | {"past_key_values.0.key": cache})
        cache = outputs["present.0.key"]
        assert rel_l2(whole[:, i : i + 1], outputs["logits"]) < 0.03
    assert cache.dtype == ml_dtypes.bfloat16


def test_genais_configuration_gives_the_head_size_and_the_end_token(tmp_path):
    model = decoder()
    model.graph.input[3].type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    path, options = saved(model, tmp_path / "model.onnx"), {"data": {"input_ids": PROMPT}, "generate": 6}
    with pytest.raises(bf16conv.Error, match="kv_cache_dim"):
        bf16conv.diff(path, path, **options)
    config = {"model": {"decoder": {"head_size": 32}, "eos_token_id": list(range(50))}}
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    assert bf16conv.diff(path, path, **options).to_dict()["generation"]["tokens"] == 1
    assert len(bf16conv.diff(path, path).to_dict()["steps"]) == 4


def with_newer_inputs(model):
    """Takes positions for three directions, and gives logits for as many tokens as it is asked."""
    graph, make = model.graph, onnx.helper
    graph.input[2].CopyFrom(make.make_tensor_value_info("position_ids", 7, [3, "batch", "sequence"]))
    graph.input.append(make.make_tensor_value_info("num_logits_to_keep", 7, []))
    for node in graph.node:
        node.input[:] = ["plain" if name == "position_ids" else name for name in node.input]
    graph.node[-1].output[0] = "all_logits"
    graph.node.insert(0, make.make_node("ReduceMax", ["position_ids"], ["plain"], axes=[0], keepdims=0))
    graph.node.extend(
        [
            make.make_node("Constant", [], ["far"], value_ints=[2**31]),
            make.make_node("Mul", ["num_logits_to_keep", "one"], ["kept"]),
            make.make_node("Neg", ["kept"], ["start"]),
            make.make_node("Slice", ["all_logits", "start", "far", "one"], ["logits"]),
        ]
    )
    return model


@pytest.mark.parametrize("generate", [None, 12])
def test_positions_in_three_directions_and_the_count_of_logits_are_derived(generate):
    options = {"data": {"input_ids": PROMPT}, "generate": generate}
    plain, newer = (
        bf16conv.diff(form(decoder()), form(decoder(head_seed=3)), **options).to_dict()
        for form in (lambda model: model, with_newer_inputs)
    )
    assert [newer[key] for key in ("steps", "generation")] == [plain[key] for key in ("steps", "generation")]
    assert len(newer["steps"]) == 4
