"""Export folders: every model converts, the rest is copied, and the result appears whole or not at all."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from decoders import encoder, first_decoder, later_decoder, merged
from folders import files, folder_of
from helpers import assert_refused, cli, mlp, parse, randn, saved

import bf16conv

MODELS = ["decoder_model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx", "encoder_model.onnx"]
RECORD = ".bf16conv.json"


@pytest.fixture
def export(tmp_path):
    (folder := tmp_path / "export").mkdir()
    for name, model in zip(MODELS, (first_decoder(), merged(), later_decoder()), strict=False):
        saved(model, folder / name)
    saved(encoder(), folder / MODELS[-1], save_as_external_data=True, location="encoder_model.onnx_data")
    (folder / "config.json").write_text('{"decoder_start_token_id": 7}')
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer" / "vocab.txt").write_text("a\nb\n")
    (folder / "model.safetensors").write_text("weights of another framework")
    return folder


def test_every_model_is_converted_and_verified_and_the_rest_is_copied(export, tmp_path):
    before, out, report = files(export), tmp_path / "out", tmp_path / "report.json"
    for _ in range(2):  # the second run replaces the first
        done = cli("convert", export, "-o", out, "--json", report)
        assert done.exit_code == 0
    assert [line.split()[:2] for line in done.stdout.splitlines()[1:5]] == [["PASSED", name] for name in MODELS]
    assert set(files(out)) == {*MODELS, "encoder_model.onnx_data", "config.json", "tokenizer/vocab.txt", RECORD}
    assert files(out)["tokenizer/vocab.txt"] == before["tokenizer/vocab.txt"]
    assert all(any(t.data_type == 16 for t in onnx.load(out / name).graph.initializer) for name in MODELS)
    assert files(export) == before
    found = json.loads(report.read_text())
    assert [(m["name"], m["converted"]) for m in found["models"]] == [(name, str(out / name)) for name in MODELS]
    assert cli("diff", export, out).stdout.startswith("PASSED: 4 models")


def test_the_decoders_are_fed_by_the_encoder_and_the_first_step(export, tmp_path):
    np.savez(data := tmp_path / "clip.npz", features=(features := randn(1, 6, 32)))
    (tmp_path / "spy.py").write_text(
        "import numpy as np\n"
        "def score(outputs, batch):\n"
        "    for name in batch.keys() & {'past_key_values.0.encoder.key', 'past_key_values.0.decoder.key'}:\n"
        f"        np.save(r'{tmp_path}/' + name, batch[name])\n"
        "    return 1.0\n"
    )
    assert cli("diff", export, export, "--data", data, "--metric", f"{tmp_path}/spy.py:score").exit_code == 0
    states = bf16conv.run(encoder(), {"features": features})["last_hidden_state"]
    first = bf16conv.run(first_decoder(), {"input_ids": [[7]], "encoder_hidden_states": states})
    for kind in ("encoder", "decoder"):
        assert np.allclose(np.load(tmp_path / f"past_key_values.0.{kind}.key.npy"), first[f"present.0.{kind}.key"])


def test_a_name_need_only_be_in_one_model(export, tmp_path):
    flags = ["--narrow-io", "past*", "--keep-fp32", "ReduceMax", "--generate", 3, "--tolerance", "logits=5%"]
    done = cli("convert", export, *flags, "--shape", "features=1x6x32", "--dim", "batch=1")
    assert (done.exit_code, done.stdout.count(" of 3 tokens agree") >= 2) == (0, True)
    assert onnx.load(tmp_path / "export.bf16" / MODELS[2]).graph.input[1].type.tensor_type.elem_type == 16
    assert_refused(cli("convert", export, "-o", tmp_path / "out", "--keep-fp32", "Nothing"), "Nothing")
    assert not (tmp_path / "out").exists()


def test_the_exit_code_is_the_worst_verdicts(export, tmp_path):
    done = cli("convert", export, "-o", tmp_path / "out", "--tolerance", "last_hidden_state=1e-6")
    assert (done.exit_code, done.stdout.count("PASSED"), done.stdout.count("FAILED")) == (1, 3, 2)


def test_an_error_in_the_last_model_leaves_the_earlier_result(export, tmp_path):
    cli("convert", export, "-o", out := tmp_path / "out")
    before = files(out)
    saved(parse("(float[2] z) => (float[2] y) { y = Relu (z) }"), export / "z.onnx")
    np.savez(data := tmp_path / "clip.npz", features=randn(1, 6, 32))
    assert_refused(cli("convert", export, "-o", out, "--data", data, "--dtype", "float16"), "'z'")
    assert files(out) == before
    assert {path.name for path in tmp_path.iterdir()} == {"export", "out", "clip.npz"}


def test_a_destination_that_would_lose_files_is_refused(export, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "notes.txt").write_text("mine")
    assert_refused(cli("convert", export, "-o", out), "notes.txt")
    assert_refused(cli("convert", export, "-o", export), "overwrite")
    assert_refused(cli("convert", export, "-o", tmp_path), "overwrite")
    assert_refused(cli("convert", export, "-o", saved(mlp(), tmp_path / "file.onnx")), "is a file")
    assert_refused(cli("convert", export, "--json", export / "config.json"), "overwrite")
    assert_refused(cli("convert", out), "no .onnx file")


@pytest.fixture
def small(tmp_path):
    return folder_of(tmp_path / "a", {"model.onnx": mlp(), "README.md": "about a"})


@pytest.mark.parametrize(
    ("theirs", "lost"),
    [
        ({"model.onnx": mlp(13)}, "model.onnx"),
        ({"README.md": "about b"}, "README.md"),
        ({"model.onnx": bf16conv.convert(mlp()).model, "README.md": "about b"}, "README.md"),
        ({"other.onnx": bf16conv.convert(mlp()).model}, "other.onnx"),
        ({"model.onnx": bf16conv.convert(mlp()).model, "model.onnx_data": "not the model's"}, "model.onnx_data"),
        ({".git/HEAD": "main"}, "HEAD"),
        ({RECORD: "[1]"}, RECORD),
    ],
)
def test_only_what_we_wrote_is_replaced(theirs, lost, small, tmp_path):
    before = files(other := folder_of(tmp_path / "b", theirs))
    assert_refused(cli("convert", small, "-o", other), lost, "would be lost")
    assert files(other) == before


def test_a_folder_inside_the_input_and_the_current_one_are_refused(small, tmp_path, monkeypatch):
    before = files(folder_of(small, {"onnx/model.onnx": mlp(13)}))
    (tmp_path / "link").symlink_to(small)
    assert_refused(cli("convert", small, "-o", small / "onnx"), "overwrite the input")
    for new in (small / "new", tmp_path / "link" / "new"):
        assert_refused(cli("convert", small, "-o", new), "inside the input")
    monkeypatch.chdir(folder_of(tmp_path, {"empty/inner": None}) / "empty" / "inner")
    for here in (".", ".."):
        assert_refused(cli("convert", small, "-o", here), "current directory")
    assert files(small) == before


def test_a_result_follows_its_source_but_an_edit_to_it_is_kept(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder_of(small, {"old.onnx": mlp(), "old.txt": "dropped later"})
    out = Path("onnx")  # also the default target's name
    assert cli("convert", small, "-o", out).exit_code == 0
    folder_of(out, {".DS_Store": "a file manager's"})
    folder_of(small, {"README.md": "exported again"})
    for name in ("old.onnx", "old.txt"):
        (small / name).unlink()
    assert cli("convert", small, "-o", out).exit_code == 0
    assert (set(files(out)), files(out)["README.md"]) == ({"model.onnx", "README.md", RECORD}, b"exported again")
    folder_of(out, {"README.md": "exported Again"})
    assert_refused(cli("convert", small, "-o", out), "README.md")


def test_a_file_that_arrives_during_the_work_is_kept(small, tmp_path, monkeypatch):
    out = tmp_path / "out"
    monkeypatch.setattr("bf16conv.support.progress.advance", lambda *_: folder_of(out, {"notes.txt": "mine"}))
    assert_refused(cli("convert", small, "-o", out), "notes.txt")
    assert files(out) == {"notes.txt": b"mine"}


def test_only_the_checkpoints_of_exported_models_are_left_out_and_they_are_listed(tmp_path):
    needed = ["2_Dense/model.safetensors", "voices/af.pt", "pre/1/model.pt", "speaker.safetensors", "pre/stub"]
    replaced = ["model.safetensors", "pytorch_model-00001-of-00002.bin", "yolo/net.pt", ".gitattributes"]
    entries = {"onnx/model.onnx": mlp(), "yolo/net.onnx": mlp(), "ensemble/1": None}
    source = folder_of(tmp_path / "a", entries | dict.fromkeys(needed + replaced, "text"))
    (source / "pre/stub").chmod(0o555)
    done = cli("convert", source, "-o", out := tmp_path / "out")
    assert set(files(out)) == {"onnx/model.onnx", "yolo/net.onnx", RECORD, *needed}
    assert (out / "ensemble" / "1").is_dir()
    assert (out / "pre/stub").stat().st_mode & 0o311 == 0o311
    assert f"replace: {', '.join(replaced)}\n" in done.stdout


def test_a_second_run_looks_at_each_side_file_a_fixed_number_of_times(small, tmp_path, monkeypatch):
    folder_of(small, {f"voices/{number}.txt": "text" for number in range(200)})
    cli("convert", small, "-o", tmp_path / "out", "--no-verify")
    looks, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda *arguments, **options: looks.append(1) or stat(*arguments, **options))
    assert cli("convert", small, "-o", tmp_path / "out", "--no-verify").exit_code == 0
    assert 200 < len(looks) < 200 * 40


def test_reports_and_batches_have_their_own_places(small, tmp_path):
    out = tmp_path / "out"
    for flag, path in (("--json", out / "README.md"), ("--json", out / "model.onnx"), ("--html", out)):
        assert_refused(cli("convert", small, "-o", out, flag, path), "two outputs")
    assert_refused(cli("convert", small, "-o", out, "--save-inputs", out / "batches"), "apart from the result")
    for flags in (("--json", out / "r.json"), ("--save-inputs", tmp_path / "batches")):
        assert cli("convert", small, "-o", out, *flags).exit_code == 0
        assert (out / "r.json").exists() == ("--json" in flags)
    assert set(np.load(tmp_path / "batches" / "model" / "0000.npz")) == {"x"}
