"""Text files, prepared by the tokenizer that lies beside the model."""

import csv
import json
import shutil
import socket
import sys
import zipfile

import numpy as np
import pytest
from decoders import decoder
from exports import ID, add_tokenizer, codes, embedder, export, reported, text_classifier, text_export, write_json
from helpers import assert_refused, cli, mlp, saved

import bf16conv

CLASSES = {"id2label": {"0": "NEGATIVE", "1": "POSITIVE"}}
RANKER = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}


@pytest.fixture
def folder(tmp_path):
    return text_export(tmp_path / "export", embedder())


def fed(folder, data, **options):
    """The batches that the model got."""
    seen = []
    model = folder / "model.onnx"
    bf16conv.diff(model, model, data=data, metric=lambda outputs, batch: seen.append(batch) or 0.0, **options)
    return seen[::2]


def written(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "good , film é\nbad\n"),
        ("a.TXT", "\ufeff\r\n good , film é \r\n\r\nbad"),
        ("a.csv", 'text,label\n"good , film é",1\nbad,0\n'),
        ("a.csv", '\ufeff\r\nID; TEXT ;Note\r\n1;good , film é;the\r\n;;\r\n\r\n2;"bad";the\r\n'),
        ("a.csv", ',review,stars,\n0,"good ,\nfilm é",4.5,\n1,bad,,\n'),
        ("a.csv", 'sentence\n"good , film é"\nbad\n'),
        ("a.tsv", "sentence\tlabel\ngood , film é\tyes\nbad\tno\n"),
        ("a.tsv", "sentence;label\ngood , film é;1\nbad;0\n"),
        ("a.csv", "stars, of five\tsentence\n1\tgood , film é\n2\tbad\n"),
        ("a.jsonl", '{"id": "x", "text": "good , film \\u00e9", "tags": []}\n\n{"text": "bad"}\n'),
        ("a.jsonl", '"good , film é"\r\n"bad"'),
        ("a.ndjson", '\ufeff{"uuid": "x", "body": "good , film é"}\n\ufeff{"uuid": "y", "body": "bad"}'),
        ("a.json", '\ufeff[\r\n {"text": "good , film é", "tags": [1]},\r\n {"text": "bad"}\r\n]'),
        ("a.json", '["good , film é", "bad"]'.encode("utf-16")),
        ("a.json", '{"text": "good , film é"}\n{"text": "bad"}\n'),
        ("a.csv", "sep=;\r\ntext;label\r\ngood , film é;1\r\nbad;0\r\n"),
        ("a.csv", 'label, text\r1, "good , film é"\r0, bad\r'),
        ("a.tsv", "text\tlabel\r\ngood , film é\t1\r\nbad\t0\r\n".encode("utf-16")),
        ("a.txt", "good , film é\nbad\n".encode("utf-16-be")),
    ],
)
def test_a_file_as_people_save_it_gives_the_tokenizers_ids(name, content, folder, tmp_path):
    (batch,) = fed(folder, written(tmp_path, name, content))
    assert batch["input_ids"].tolist() == [[2, 5, 3, 0, 0, 0], [2, 4, 8, 6, 9, 3]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0, 0, 0], [1] * 6]
    assert not batch["token_type_ids"].any()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "title,body\ngood,bad\n", "Its columns are: 'title', 'body'. Choose one, as --data"),
        ("a.csv", "good,1\nbad,0\n", "its first line seems to be data"),
        ("a.csv", "a,b\n1,2\n", "no column of text"),
        ("a.csv", "text\ngood, film\n", "line 2: 'film' is in no column"),
        ("a.csv", "My reviews,\ntext,label\ngood,1\n", "The headings must come first"),
        ("a.csv", 'text,label\n"good,1\nbad,0\n', "line 2: unexpected end of data"),
        ("a.csv", "text,label\ngood,1\nbad\n", "line 3: has 1 cell(s)"),
        ("a.csv", "text,label\ngood,1\n,0\n", "line 3: has no text"),
        ("a.csv", "text,text\ngood,bad\n", "twice"),
        ("a.csv", "text\n", "holds no text"),
        ("a.txt", "good é film".encode("cp1252"), "is not UTF-8"),
        ("a.csv", b"PK\x03\x04\x14\0\0\0\x08\0", "not compressed or as a workbook"),
        ("a.parquet", b"PAR1", "Parquet"),
        ("a.XLSX", b"PK\x03\x04", "spreadsheet"),
        ("a.jsonl.gz", b"\x1f\x8b", "unpack it"),
        ("a.tsv", 'text\n"good\nbad\nfilm"\n', "line 2: its double quote may open"),
        ("a.json", '[\n{"text": "good"},\n{"text": }]', "line 3: is no JSON"),
        ("a.json", '[{"text": "good"}, {"text": " "}]', "item 2: has no text"),
        ("a.json", '{"text": {"0": "good"}, "note": "bad"}', "'text' holds a list or an object"),
        ("a.jsonl", '{"key": "a1", "words": ["good"]}', "several columns"),
        ("a.jsonl", '{"name": "a1", "input_ids": [4, 5]}', "several columns"),
        ("a.jsonl", '{"review_id": "a1", "stars": 1}', "no column of text"),
        ("a.jsonl", '{"key": "a1", "messages": [{"role": "user", "content": "good"}]}', "no chat template"),
        ("a.csv", "messages\n\"[{'role': 'user', 'content': 'good'}]\"", "a chat that was written as a text"),
        ("a.jsonl", '{"text": "good"}\n{"text": \n', "line 2: is not one JSON value"),
        ("a.jsonl", "[1]\n", "line 1: is a list"),
        ("a.jsonl", '"\\ud800"\n', "line 1: the tokenizer refuses it"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(name, content, cause, folder, tmp_path):
    assert_refused(cli("convert", folder, "--data", written(tmp_path, name, content)), name, cause)
    assert not (tmp_path / "export.bf16").exists()


def test_columns_can_be_chosen_and_a_cross_encoder_takes_two(folder, tmp_path):
    data = written(tmp_path, "a.csv", "query,text,label\ngood,bad film,yes\n")
    assert fed(folder, data)[0]["input_ids"].tolist() == [[2, 5, 6, 3]]
    assert fed(folder, f"{data}:Query")[0]["input_ids"].tolist() == [[2, 4, 3]]
    assert fed(folder, f"{data}:text,query")[0]["input_ids"].tolist() == [[2, 5, 6, 3, 4, 3]]
    assert_refused(cli("convert", folder, "--data", f"{data}:querry"), "Did you mean 'query'")
    assert_refused(cli("convert", folder, "--data", f"{data}:text", "--json", data), "overwrite")
    write_json(folder, config=RANKER)
    (pair,) = fed(folder, data)
    assert (pair["input_ids"].tolist(), pair["token_type_ids"].tolist()) == ([[2, 4, 3, 5, 6, 3]], [[0, 0, 0, 1, 1, 1]])


def test_texts_are_batched_by_length_and_read_as_a_stream(folder, tmp_path, monkeypatch):
    data = written(tmp_path, "a.txt", "good\nthe film the film\n" * 8)
    assert [batch["input_ids"].shape for batch in fed(folder, data)] == [(8, 3), (8, 6)]
    monkeypatch.setattr("bf16conv.data.raw.texts._WINDOW", 6)
    assert [len(batch["input_ids"]) for batch in fed(folder, data)] == [6, 6, 4]


def test_a_text_that_is_cut_short_is_counted(folder, tmp_path):
    data = written(tmp_path, "a.txt", "good film\nthe good good film\n")
    assert "cut short" not in cli("convert", folder, "--data", data).stdout
    write_json(folder, sentence_bert_config={"max_seq_length": 4})
    assert fed(folder, data)[0]["input_ids"].tolist() == [[2, 4, 6, 3], [2, 7, 4, 3]]
    assert "longer than the model takes: 1 sample" in cli("convert", folder, "--data", data).stdout


def test_a_model_of_fixed_size_gets_that_size(tmp_path):
    folder = text_export(tmp_path / "export", embedder(shape="1, 4"))
    batches = fed(folder, written(tmp_path, "a.txt", "good\nthe good film\n"))
    assert [batch["input_ids"].tolist() for batch in batches] == [[[2, 4, 3, 0]], [[2, 7, 4, 3]]]


def test_prompts_are_never_padded(tmp_path):
    add_tokenizer(folder := export(tmp_path / "export", decoder()), marks=False)
    batches = fed(folder, written(tmp_path, "a.txt", "the good film\nbad\n"))
    assert [batch["input_ids"].tolist() for batch in batches] == [[[7, 4, 6]], [[5]]]


@pytest.mark.parametrize("labels", ["Mood", "stars", "y.npy", "y.txt"])
def test_accuracy_on_a_labelled_table_fails_a_damaged_classifier(labels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    good, damaged = (text_export(tmp_path / f"e{n}", text_classifier(n), config=CLASSES) for n in (1, 0))
    data = written(tmp_path, "a.csv", "text,mood,stars\nthe good film,Positive,1.0\nbad,negative,0\nbad film,,\n")
    np.save("y.npy", [1, 0, -1])
    written(tmp_path, "y.txt", "positive\nnegative\n-1\n")
    gate = ("--data", data, "--labels", labels, "--metric", "accuracy")
    assert reported(tmp_path, "convert", good, *gate)[1]["model"]["verdict"] == "pass"
    done, found = reported(tmp_path, "diff", good / "model.onnx", damaged / "model.onnx", *gate)
    assert (done.exit_code, *map(found["task"].get, ("original", "converted", "samples"))) == (1, 1, 0.5, 2)
    assert "a.csv, line 2: 1 became 0; the label is 1" in done.stdout


def test_labels_that_do_not_fit_are_refused(tmp_path):
    folder = text_export(tmp_path / "export", text_classifier(), config=CLASSES)
    command = ("diff", folder, folder, "--data", written(tmp_path, "a.csv", "text,y\nbad,negative\ngood,positiv\n"))
    assert_refused(cli(*command, "--labels", "y"), "line 3", "Did you mean 'POSITIVE'")
    assert_refused(cli(*command, "--labels", "class"), "has no column 'class'", "'text', 'y'")
    for count in (1, 3):
        np.save(tmp_path / "y.npy", [0] * count)
        assert_refused(cli(*command, "--labels", tmp_path / "y.npy"), f"holds {count} labels")


def test_a_model_in_the_onnx_subfolder_finds_the_tokenizer_above(folder, tmp_path):
    write_json(folder, config={})
    (folder / "onnx").mkdir()
    shutil.move(folder / "model.onnx", folder / "onnx")
    assert fed(folder / "onnx", written(tmp_path, "a.txt", "good"))[0]["input_ids"].tolist() == [[2, ID["good"], 3]]


def test_a_bare_model_is_shown_the_loader(tmp_path):
    done = cli("convert", saved(mlp(), tmp_path / "m.onnx"), "--data", written(tmp_path, "s.csv", "text\ngood\n"))
    assert_refused(done, "no tokenizer beside the model", "examples/loaders/text.py")


def test_with_no_data_the_model_reads_sentences(folder, tmp_path):
    (batch,) = fed(folder, None)
    assert set(batch["input_ids"].flat) == {0, 1, 2, 3, ID["the"], ID[","]}
    done, found = reported(tmp_path, "convert", folder)
    assert (codes(found["model"]), "a few built-in sentences" in done.stdout) == (["built_in_sentences"], True)
    assert "synthetic_inputs" in codes(reported(tmp_path, "convert", folder, "--dim", "length=5")[1]["model"])


def test_without_the_extra_text_is_refused_and_no_data_still_works(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_refused(cli("convert", folder, "--data", written(tmp_path, "a.txt", "good")), "pip install '.[preprocess]'")
    assert codes(reported(tmp_path, "convert", folder)[1]["model"]) == ["synthetic_inputs", "tokenizer_unused"]


@pytest.mark.parametrize("fault", ["no vocabulary", "refuses it"])
def test_a_faulty_tokenizer_refuses_text_and_leaves_a_plain_conversion_alone(fault, folder, tmp_path):
    file = folder / "tokenizer.json"
    if fault == "no vocabulary":
        file.unlink()
        write_json(folder, tokenizer_config={"tokenizer_class": "BertTokenizer"})
    else:
        file.write_text(file.read_text().replace('"unk_token": "[UNK]"', '"unk_token": "lost"'))
    done = cli("convert", folder, "--data", written(tmp_path, "a.txt", "unheard"))
    assert_refused(done, "cannot be loaded" if fault == "no vocabulary" else fault)
    assert "tokenizer_unused" in codes(reported(tmp_path, "convert", folder)[1]["model"])


def test_saved_inputs_repeat_the_check_without_the_text(tmp_path):
    folder = text_export(tmp_path / "export", text_classifier(), config=CLASSES)
    data, model = written(tmp_path, "a.csv", "text,y\ngood,positive\nbad film,negative\n"), folder / "model.onnx"
    cli("diff", model, model, "--data", data, "--save-inputs", tmp_path / "in")
    assert set(np.load(tmp_path / "in" / "0000.npz")) == {"input_ids", "attention_mask", "token_type_ids", "text", "y"}
    assert bf16conv.diff(model, model, data=tmp_path / "in", labels="y").to_dict()["task"]["original"] == 1


def test_nothing_connects_and_the_folders_code_never_runs(folder, tmp_path, monkeypatch):
    tried = []
    for owner, name in ((socket.socket, "connect"), (socket, "getaddrinfo")):
        monkeypatch.setattr(owner, name, lambda *arguments, **options: tried.append(arguments) or 1 / 0)
    data = written(tmp_path, "a.txt", "good")
    assert cli("convert", folder, "--data", data).exit_code == 0
    (folder / "own.py").write_text(f"open(r'{tmp_path / 'ran'}', 'w')\n")
    add_tokenizer(folder, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    assert_refused(cli("convert", folder, "--data", data), "own code, which is never run")
    assert (tried, (tmp_path / "ran").exists()) == ([], False)


def texts_in(folder, data):
    return sorted(text for batch in fed(folder, data) for text in batch["text"].tolist())


AWKWARD = [" good\n", '"Jaws" is a fine film', '"bad', "the\tfilm\n\nthe", 'a 5" film"', "good, bad"]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_a_tables_text_is_kept_as_it_is(name, delimiter, quoting, folder, tmp_path):
    with (tmp_path / name).open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("n", "text"), *enumerate(AWKWARD)])
    assert texts_in(folder, tmp_path / name) == sorted(AWKWARD)


@pytest.mark.parametrize(
    "texts",
    [
        ['"Jaws" is a fine film', "bad", '"good"'],
        ["the", '"good', "bad", "film", 'good film"'],
        ['"good', "bad"],
        ['"good"', 'a 5" film'],
        ['" good " , bad', "bad"],
    ],
)
@pytest.mark.parametrize("line", ["{text}\t{n}\n", "{n}\t{text}\r\n"])
def test_a_tsv_that_does_not_quote_gives_every_row(texts, line, folder, tmp_path):
    content = line.format(text="text", n="n") + "".join(line.format(text=text, n=n) for n, text in enumerate(texts))
    assert texts_in(folder, written(tmp_path, "a.tsv", content)) == sorted(texts)


def test_a_final_newline_reaches_the_tokenizer(tmp_path):
    add_tokenizer(folder := export(tmp_path / "export", decoder()), marks=False)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    newline = {"type": "Replace", "pattern": {"String": "\n"}, "content": " ,"}
    write_json(folder, tokenizer=tokenizer | {"normalizer": newline})
    for name, content in (("a.jsonl", '{"text": "good\\n"}'), ("a.csv", 'text\r\n"good\r\n"\r\n')):
        assert fed(folder, written(tmp_path, name, content))[0]["input_ids"].tolist() == [[ID["good"], ID[","]]]


def test_polygraphys_json_is_still_batches(folder, tmp_path):
    batch = {"text": "bad", "input_ids": [[7, 7]], "attention_mask": [[1, 1]], "token_type_ids": [[0, 0]]}
    assert fed(folder, written(tmp_path, "a.json", json.dumps([batch])))[0]["input_ids"].tolist() == [[7, 7]]


@pytest.mark.parametrize(("name", "line"), [("a.txt", "{}"), ("a.csv", 'text\n"{}"'), ("a.jsonl", '"{}"')])
def test_a_huge_text_is_cut_before_it_is_tokenized(name, line, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("bf16conv.data.raw.tables.LONGEST", 150_000)
    data = written(tmp_path, name, line.format("the " * 200_000))
    assert_refused(cli("convert", folder, "--data", data), "limit of 32,768 tokens")
    write_json(folder, sentence_bert_config={"max_seq_length": 4})
    (batch,) = fed(folder, data)
    assert (batch["input_ids"].tolist(), len(batch["text"][0])) == ([[2, 7, 7, 3]], 150_000)


def test_the_default_prompt_comes_first_and_the_report_says_what_was_read(folder, tmp_path):
    settings = {"prompts": {"query": "the ", "passage": "film "}, "default_prompt_name": "query"}
    write_json(folder, config_sentence_transformers=settings)
    table, lines = written(tmp_path, "a.csv", "id,body\n" + "x,good\n" * 11), written(tmp_path, "b.txt", "bad")
    assert fed(folder, lines)[0]["input_ids"].tolist() == [[2, ID["the"], ID["bad"], 3]]
    done, found = reported(tmp_path, "convert", folder, "--data", table, "--data", lines)
    (read,) = (each["figures"] for each in found["model"]["diagnostics"] if each["code"] == "data_read")
    assert [(each["columns"], each["count"], each["prompt"]) for each in read["sources"]] == [
        (["body"], 11, "the "),
        ([], 1, "the "),
    ]
    assert (read["count"], "11 texts from the column 'body'" in done.stdout) == (12, True)


@pytest.mark.parametrize(
    ("content", "causes"),
    [
        ("negative\n\npositiv\n", ("y.txt, line 3", "'positiv'")),
        ("label\nnegative\npositive\n", ("y.txt, line 1", "heading", "'label'")),
        ("0\n1\n0\n", ("y.txt: holds 3", "'0', a heading")),
        ("\npositive\n", ("y.txt: holds 1", "Line 1 is blank")),
        ("0\n7\n", ("y.txt, line 2", "'7'")),
    ],
)
def test_a_fault_in_a_labels_file_is_blamed_on_its_line(content, causes, tmp_path):
    folder = text_export(tmp_path / "export", text_classifier(), config=CLASSES)
    data, labels = written(tmp_path, "a.txt", "bad film\ngood\n"), written(tmp_path, "y.txt", content)
    assert_refused(cli("diff", folder, folder, "--data", data, "--labels", labels), *causes)


def test_saved_inputs_are_paired_with_the_labels_of_the_texts(tmp_path):
    model = text_export(tmp_path / "export", text_classifier(), config=CLASSES) / "model.onnx"
    texts = [written(tmp_path, "a.txt", "the good film\nbad\n"), written(tmp_path, "b.txt", "the bad film\ngood\n")]
    labels = written(tmp_path, "y.txt", "positive\r\nnegative\r\n0\r\n1\r\n\r\n".encode("utf-16"))
    cli("diff", model, model, "--data", texts[0], "--data", texts[1], "--save-inputs", saved := tmp_path / "in")
    assert bf16conv.diff(model, model, data=saved, labels=labels).to_dict()["task"]["original"] == 1
    with zipfile.ZipFile(saved / "0000.npz", "a") as archive:
        archive.comment = b"inputs saved by bf16conv"  # as release 0.2.0 left it
    assert_refused(cli("diff", model, model, "--data", saved, "--labels", labels), "out of order")
    assert cli("diff", model, model, "--data", saved).exit_code == 0


def test_a_hub_id_is_told_from_a_mistyped_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_refused(cli("convert", "owner/Net-1.5"), "hf download owner/Net-1.5 --local-dir Net-1.5")
    (tmp_path / "exports").mkdir()
    for path in ("exports/net", "owner/net.onnx"):
        assert_refused(cli("convert", path), "No such file")
