"""Chats, prepared by the tokenizer's template."""

import json

import pytest
from decoders import decoder
from exports import ID, add_tokenizer, codes, export, reported, write_json
from helpers import assert_refused, cli

import bf16conv

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.name }} {% endfor %}"
    "{% for m in messages %}{{ {'system': 'w10', 'user': 'w11', 'assistant': 'w12'}[m.role] }} {{ m.content }} "
    "{% endfor %}{% if add_generation_prompt %}w12{% endif %}"
)
USER, REPLY = {"role": "user", "content": "good film"}, {"role": "assistant", "content": "bad"}


def chat_export(folder, template=TEMPLATE, **options):
    add_tokenizer(export(folder, decoder(**options)), chat_template=template)
    return folder


def chats(tmp_path, *rows):
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def prompt(folder, data):
    seen, model = [], folder / "model.onnx"
    bf16conv.diff(model, model, data=data, metric=lambda outputs, batch: seen.append(batch) or 0.0)
    return seen[0]["input_ids"][0].tolist()


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"key": "a1", "source": "the", "messages": [USER]}, "w11 good film w12"),
        ([USER, REPLY], "w11 good film w12"),
        ({"messages": [USER, REPLY, USER]}, "w11 good film w12 bad w11 good film w12"),
        ({"conversations": [{"from": "human", "value": "the"}, {"from": "gpt", "value": "bad"}]}, "w11 the w12"),
        ({"system": "the", "messages": [USER | {"content": [{"type": "text", "text": "bad"}]}]}, "w10 the w11 bad w12"),
        ({"tools": [{"name": "w20"}], "messages": [USER]}, "w20 w11 good film w12"),
    ],
)
def test_a_chat_is_made_ready_for_the_reply(row, words, tmp_path):
    assert prompt(chat_export(tmp_path / "export"), chats(tmp_path, row)) == [ID[word] for word in words.split()]


def test_a_long_chat_keeps_its_end(tmp_path):
    write_json(folder := chat_export(tmp_path / "export"), config={"n_positions": 2})
    assert prompt(folder, data := chats(tmp_path, [USER])) == [ID["film"], ID["w12"]]
    assert "samples_cut_short" in codes(reported(tmp_path, "convert", folder, "--data", data)[1]["model"])


def test_a_long_prompt_leaves_room_for_what_is_generated(tmp_path):
    write_json(folder := chat_export(tmp_path / "export"), config={"n_positions": 128})
    data = chats(tmp_path, [USER | {"content": "the " * 200}])
    found = reported(tmp_path, "diff", folder, folder, "--data", data, "--generate", "6")[1]["model"]
    assert (found["verdict"], found["generation"]["tokens"]) == ("pass", 6)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [REPLY]}, "no message to reply to"),
        ({"messages": [USER, "bad"]}, "must be an object"),
        ({"messages": [{"role": "user", "text": "bad"}]}, "is missing"),
        ({"messages": [USER | {"content": [{"type": "image", "url": "a.png"}]}]}, "more than text"),
        ({"messages": ["good"], "key": "a1"}, "holds a list"),
        ({"key": "a1"}, "has no text"),
    ],
)
def test_a_faulty_chat_is_refused_by_its_line(row, cause, tmp_path):
    data = chats(tmp_path, {"messages": [USER], "key": "a0"}, row)
    assert_refused(cli("convert", chat_export(tmp_path / "export"), "--data", data), "line 2", cause)


def test_a_template_stays_in_the_sandbox(tmp_path):
    folder = chat_export(tmp_path / "export", "{{ messages.__class__.__name__ }}")
    assert_refused(cli("convert", folder, "--data", chats(tmp_path, [USER])), "chat template", "unsafe")


def test_chats_gate_a_decoder_and_a_damaged_one_fails(tmp_path):
    good, damaged = chat_export(tmp_path / "good"), chat_export(tmp_path / "damaged", head_seed=3)
    data = chats(tmp_path, {"id": "a", "messages": [USER]}, {"id": "b", "messages": [USER, REPLY, USER]})
    gate = ("--data", data, "--generate", "4", "--metric", "kl", "--tolerance", "0.01")
    done, found = reported(tmp_path, "convert", good, *gate)
    (source,) = next(d["figures"]["sources"] for d in found["model"]["diagnostics"] if d["code"] == "data_read")
    assert (done.exit_code, source["kind"], source["columns"], source["count"]) == (0, "chat", ["messages"], 2)
    assert cli("diff", good, damaged, *gate).exit_code == 1
