"""After any race, kill or signal there is one whole result, or a model that refuses to load."""

import gc
import multiprocessing
import os
import signal
import stat
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import pytest
from folders import files, folder_of
from helpers import assert_refused, cli, mlp, parse, randn, saved, weight

import bf16conv
import bf16conv.pipeline.attempts
from bf16conv.ir.io.load import load

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def rivals():
    """Two conversions whose data files have one length, so that each model would load with the other's."""
    gc.collect()  # a forked child that frees an earlier test's runtime would wait for threads that it does not have
    return [bf16conv.convert(mlp(), keep_fp32=node) for node in ("first", "second")]


def weights(model):
    return [(tensor.data_type, tensor.raw_data) for tensor in model.graph.initializer]


def names(folder):
    return sorted(entry.name for entry in folder.iterdir())


def test_300_racing_saves_never_mix(rivals, tmp_path):
    path, turn, whole = tmp_path / "m.onnx", FORK.Barrier(3), [weights(rival.model) for rival in rivals]

    def save(conversion):
        for _ in range(300):
            turn.wait(60)
            conversion.save(path, external_data=True)
            turn.wait(60)

    racers = [FORK.Process(target=save, args=[rival], daemon=True) for rival in rivals]
    for racer in racers:
        racer.start()
    winners = set()
    for _ in range(300):
        turn.wait(60)
        turn.wait(60)
        winners.add(whole.index(weights(onnx.load(path))))
        assert names(tmp_path) == ["m.onnx", "m.onnx.data"]
    assert winners == {0, 1}


def killed_before_rename(number, conversion, path, external):
    def save():
        renames, replace = count(), Path.replace
        Path.replace = lambda *paths: (
            os.kill(os.getpid(), signal.SIGKILL) if next(renames) == number else replace(*paths)
        )
        conversion.save(path, external_data=external)

    (process := FORK.Process(target=save)).start()
    process.join()
    return process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("external", [True, False])
def test_a_kill_at_each_rename_mixes_nothing_and_the_next_save_cleans_up(rivals, external, tmp_path):
    path, (earlier, later) = tmp_path / "m.onnx", rivals
    for number in count():
        earlier.save(path, external_data=True)
        if not killed_before_rename(number, later, path, external):
            break
        assert not path.exists() or weights(onnx.load(path)) == weights(earlier.model)
        later.save(tmp_path / "other.onnx")
        assert names(tmp_path) == ["m.onnx", "m.onnx.data", "other.onnx"]
        assert weights(onnx.load(path)) == weights(earlier.model)
    assert number == 3 + external
    assert weights(onnx.load(path)) == weights(later.model)


def test_cleaning_up_spares_a_save_in_progress_and_other_hidden_files(rivals, tmp_path, monkeypatch):
    (tmp_path / ".bf16conv-notes").write_text("mine")
    (tmp_path / f".bf16conv-{'0' * 16}").mkdir()  # left by a killed run

    def save_another(*_):
        monkeypatch.undo()
        rivals[1].save(tmp_path / "b.onnx")

    monkeypatch.setattr("bf16conv.support.progress.advance", save_another)
    rivals[0].save(tmp_path / "a.onnx")
    assert names(tmp_path) == [".bf16conv-notes", "a.onnx", "b.onnx"]


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGTERM])
def test_a_signal_leaves_no_temporary_file(ending, tmp_path):
    path = saved(mlp(), tmp_path / "m.onnx")
    stall = "import time, bf16conv.support.progress as p; p.advance = lambda *_: print(flush=True) or time.sleep(60)"
    stall += "; import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)"  # the tests may run under nohup
    command = [sys.executable, "-c", f"{stall}; from bf16conv.cli import main; main()", "convert", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert len(names(tmp_path)) > 1
        time.sleep(0.05)
        process.send_signal(ending)
    assert (process.returncode, names(tmp_path)) == (130, ["m.onnx"])


def test_overwriting_keeps_a_files_mode(rivals, tmp_path):
    rivals[0].save(tmp_path / "m.onnx", external_data=True)
    modes = {tmp_path / "m.onnx": 0o600, tmp_path / "m.onnx.data": 0o640}
    for file, mode in modes.items():
        file.chmod(mode)
    rivals[1].save(tmp_path / "m.onnx", external_data=True)
    assert {file: stat.S_IMODE(file.stat().st_mode) for file in modes} == modes


def test_a_single_file_removes_its_earlier_data_and_no_other(rivals, tmp_path):
    rivals[0].save(path := tmp_path / "m.onnx", external_data=True)
    rivals[0].save(path, external_data=False)
    assert names(tmp_path) == ["m.onnx"]
    (tmp_path / "m.onnx.data").write_text("someone else's")
    rivals[0].save(path, external_data=False)
    assert names(tmp_path) == ["m.onnx", "m.onnx.data"]


def test_a_single_file_spares_data_that_the_input_shares(tmp_path):
    out = saved(mlp(), tmp_path / "out.onnx", save_as_external_data=True, location="out.onnx.data")
    (path := tmp_path / "m.onnx").write_bytes(out.read_bytes())
    assert cli("convert", path, "-o", out, "--single-file").exit_code == 0
    assert weights(onnx.load(path)) == weights(mlp())


def test_missing_folders_are_made_unless_the_run_fails(tmp_path):
    path, deep = saved(mlp(), tmp_path / "m.onnx"), tmp_path / "new" / "folder"
    assert_refused(cli("convert", path, "-o", deep / "x.onnx", "--keep-fp32", "nothing"), "matches no node")
    assert names(tmp_path) == ["m.onnx"]
    assert cli("convert", path, "-o", deep / "x.onnx", "--json", deep / "reports" / "r.json").exit_code == 0
    assert names(deep) == ["reports", "x.onnx"]


@pytest.mark.parametrize("edited", [False, True])
def test_the_inputs_data_stays_protected_once_the_model_is_read(edited, tmp_path):
    path = saved(mlp(), tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    result = bf16conv.convert(path)
    assert result.model.graph.node
    if edited:
        result.model.doc_string = "edited"
    for save in (result.save, bf16conv.diff(mlp(), result).save_json, bf16conv.convert(result).save):
        with pytest.raises(bf16conv.Error, match="would overwrite the input"):
            save(tmp_path / "weights.bin")


@pytest.mark.parametrize("source", ["export", "export/m.onnx"])
@pytest.mark.parametrize("flags", [("--labels", "word"), ("--metric", "none.py:score"), ("--data", "odd.npz")])
def test_bad_input_that_shows_only_in_the_run_keeps_the_earlier_result(source, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "(float[N, 32] x, int64[N] i) => (float[N, 32] y) { a = MatMul (x, w)  y = Gather (a, i) }"
    folder_of(tmp_path, {"export/m.onnx": parse(text, w=weight(32, 32)), "none.py": "def score(outputs, batch): pass"})
    np.savez("x.npz", x=randn(2, 32), i=[0, 1], word=["cat", "dog"])
    np.savez("odd.npz", x=randn(2, 32), i=[0, 9])
    assert cli("convert", source, "-o", "out", "--dtype", "float16").exit_code == 0
    before = files(tmp_path)
    assert_refused(done := cli("convert", source, "-o", "out", "--data", "x.npz", *flags))
    assert ".bf16conv-" not in done.stderr
    assert {name: content for name, content in files(tmp_path).items() if "pycache" not in name} == before


def test_racing_converts_each_verify_their_own_file(tmp_path, monkeypatch):
    path, out, verify = saved(mlp(), tmp_path / "m.onnx"), tmp_path / "out.onnx", bf16conv.pipeline.attempts.verify

    def verify_after_a_rival(evaluator, written, layers):
        bf16conv.convert(mlp(), keep_fp32="*").save(tmp_path / "rival.onnx")
        (tmp_path / "rival.onnx").replace(out)
        return verify(evaluator, load(written.path))

    monkeypatch.setattr("bf16conv.pipeline.attempts.verify", verify_after_a_rival)
    assert cli("convert", path, "-o", out, "--tolerance", "1e-6", "--target", "openvino").exit_code == 1
    assert onnx.load(out) == bf16conv.convert(mlp(), target="openvino").model


@pytest.mark.parametrize("source", ["export", "export/m.onnx"])
def test_each_file_is_on_the_disk_before_it_takes_its_name(source, tmp_path, monkeypatch):
    folder_of(tmp_path, {"export/m.onnx": mlp(), "export/sub/vocab.txt": "words", "result": None})
    flushed, at_the_rename, replace = {}, [], Path.replace
    monkeypatch.setattr(os, "fsync", lambda handle: flushed.update({os.fstat(handle).st_ino: os.fstat(handle).st_size}))
    monkeypatch.setattr(Path, "replace", lambda *paths: at_the_rename.append(dict(flushed)) or replace(*paths))
    assert cli("convert", tmp_path / source, "-o", tmp_path / "result" / "out", "--external-data").exit_code == 0
    written = {path.stat().st_ino: path.stat().st_size for path in (tmp_path / "result").rglob("*")}
    assert len(written) >= 2
    assert written.items() <= at_the_rename[0].items()
    assert (tmp_path / "result").stat().st_ino in flushed.keys() - at_the_rename[-1].keys()


def test_a_read_only_file_stays_so_but_its_draft_never_is(rivals, tmp_path, monkeypatch):
    rivals[0].save(path := tmp_path / "m.onnx")
    path.chmod(0o400)
    modes, replace = [], Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: modes.append(paths[0].stat().st_mode) or replace(*paths))
    rivals[1].save(path)
    assert [stat.S_IMODE(mode) for mode in (*modes, path.stat().st_mode)] == [0o600, 0o400]


def test_a_name_that_is_not_utf8_cannot_have_a_data_file(tmp_path):
    path, out = saved(mlp(), tmp_path / "m.onnx", save_as_external_data=True), tmp_path / "caf\udce9.onnx"
    before = names(tmp_path)
    assert_refused(cli("convert", path, "-o", out), "not UTF-8")
    assert names(tmp_path) == before
    assert cli("convert", path, "-o", out, "--single-file").exit_code == 0


def test_a_crash_names_the_result_and_not_its_draft(tmp_path):
    text = "(float[1] x) => (float[1] y) { a = Neg (x)  b = Neg (a)  i = Cast <to = 7> (b)  y = Gather (table, i) }"
    path = saved(parse(text, table=randn(1000)), tmp_path / "m.onnx")
    np.savez(data := tmp_path / "x.npz", x=np.float32([999]))  # 1,000 in bfloat16
    done = cli("convert", path, "--data", data, "--force-narrow", "Neg")
    assert (done.exit_code, ".bf16conv-" in done.stdout) == (1, False)
    assert f"{tmp_path}/m.bf16.onnx: " in done.stdout
