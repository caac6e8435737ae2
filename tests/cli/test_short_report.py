"""What the terminal shows by default, and the words that it uses."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from decoders import decoder
from helpers import between_matmuls, cli, compared, mlp, parse, randn, saved, weight

from bf16conv.cli.shell import working
from bf16conv.support import progress


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", x=randn(4, 32))


def printed(model, *flags):
    return cli("convert", saved(model, "m.onnx"), *flags).stdout


def test_a_pass_gives_the_verdict_the_error_the_size_the_runtimes_and_the_file():
    lines = printed(mlp(), "--data", "x.npz", "--html", "r.html", "--json", "r.json").splitlines()
    assert [line.split()[0] for line in lines] == ["PASSED", "Error:", "Size:", "Should", "Not", "Wrote"]
    full = printed(mlp(), "--data", "x.npz", "--html", "r.html", "--json", "r.json", "-v")
    for rest in ("SNR", "T4", "--keep-fp32", "Casts added"):
        assert (rest in " ".join(lines), rest in full) == (False, True)


def test_notes_give_way_at_twelve_lines_and_the_cache_is_named():
    flags = (
        "--dtype",
        "auto",
        "--narrow-io",
        "past*",
        "--narrow-io",
        "present*",
        "--tolerance",
        "1%",
        "--tolerance",
        "0.2%",
    )
    lines = printed(decoder(), *flags).splitlines()
    assert (lines[0].split()[0], len(lines)) == ("PASSED", 12)
    assert any("Inputs and outputs in float16: the key-value cache" in line for line in lines)
    assert lines[-2].startswith("Synthetic inputs") and lines[-2].endswith("more notes)")
    assert "the last wins" in printed(decoder(), *flags, "-v")


def test_a_failure_has_one_figure_for_its_error_and_one_next_step_in_percent():
    text = printed(mlp(), "--data", "x.npz", "--tolerance", "0.009%")
    assert len(set(re.findall(r"(?:error is|Error:) (\S+%)", text))) == 1
    assert (text.count("Next step"), text.split()[-3:]) == (1, ["--tolerance", "0.009%", "--tune"])


def test_a_note_that_asks_for_no_action_needs_v():
    model = between_matmuls("b = HardSigmoid (a)")
    flags = ("--data", "x.npz", "--target", "ort-cuda", "--dtype", "float16", "--force-narrow", "*", "--json", "r.json")
    text = printed(model, *flags)
    (note,) = (
        d["text"] for d in json.loads(Path("r.json").read_text())["diagnostics"] if d["code"] == "rests_on_reading"
    )
    assert (note in text, "more note" in text, note in printed(model, *flags, "-v")) == (False, False, True)


def test_a_narrow_miss_shows_the_digits_that_miss():
    assert "is 1.0004%, which misses the tolerance of 1%" in compared([[1.0]], [[1.010004]], tolerance=0.01).findings[0]


def test_a_message_names_the_flag_that_it_is_about():
    force, io = "--force-narrow", "--narrow-all-io"
    model = parse("(float[4, 32] x) => (float[4, 32] y) { [it] a = MatMul (x, w)  y = Cos (a) }", w=weight(32, 32))
    texts = [printed(model, force, "it"), cli("explain", "m.onnx", force, "it").stdout]
    texts += [cli("convert", "m.onnx", force, "absent").stderr, printed(model, io)]
    assert [set(re.findall(r"--force-\w+|--\S+-io", text)) for text in texts] == [{force}, {force}, {force}, {io}]


def test_the_largest_value_is_one_that_is_left_in_float16():
    model = between_matmuls("big = Mul (a, k)  b = Div (big, k)", k=np.float32(1e9))
    text = printed(model, "--dtype", "float16", "--data", "x.npz", "-v")
    assert float(re.search(r"the largest value in float16 is (\S+), of at most 65,504", text)[1]) < 10


def test_a_fix_that_leaves_no_work_in_16_bits_says_so():
    text = printed(mlp(), "--data", "x.npz", "--layers", "--tolerance", "0.01%")
    assert text.count("undoes the conversion") == 2  # under the node, and in the next step


def test_a_folders_line_has_the_worst_output(tmp_path):
    text = "(float[4, 32] x) => (float[4, 32] same, float[4, 32] y) { same = Identity (x)  y = MatMul (x, w) }"
    (tmp_path / "export").mkdir()
    saved(parse(text, w=weight(32, 32)), "export/m.onnx")
    assert re.search(r"m.onnx +y 0.\d+% off", cli("convert", "export").stdout)


def test_a_log_gets_a_few_lines_of_progress_in_ten_minutes(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    with working():
        for now[0] in range(600):
            progress.advance("Trying plans", now[0], 600)
    assert capsys.readouterr().err.splitlines() == [
        f"Trying plans: {waited / 600:.0%} ({waited} s, about {600 - waited} s left)"
        for waited in (10, 20, 40, *range(80, 600, 60))
    ]


def test_no_time_left_is_guessed_from_the_very_start_of_a_task(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    with working():
        for now[0] in range(11):
            progress.advance("Comparing", now[0], 10_000)
    assert capsys.readouterr().err == "Comparing: 0% (10 s)\n"


def test_many_figures_share_a_line_to_stay_within_twelve():
    gates = ("--metric", "rel_l2", "--metric", "cosine", "--metric", "max_abs")
    limits = ("--tolerance", "1%", "--tolerance", "99%", "--tolerance", "1")
    os.mkdir("d")
    for number in range(4):
        np.savez(f"d/{number}.npz", x=randn(4, 32, seed=number))
    text = printed(mlp(), "--dtype", "auto", "--tune", "--narrow-all-io", "--data", "d", *gates, *limits)
    assert text.startswith("PASSED") and len(text.splitlines()) <= 12
    assert "cosine similarity" in text and "largest absolute error" in text


def test_an_overflowing_file_is_repaired_by_its_next_step_which_says_what_it_did():
    examples = Path(__file__).parents[2] / "examples"
    subprocess.run([sys.executable, examples / "overflowing.py", "."], check=True)
    done = cli("diff", "theirs.onnx", "theirs.onnx", "--data", examples / "digits" / "data", "--layers")
    assert (done.exit_code, "at the node 'dense2'" in done.stdout) == (1, True)
    text = cli(*shlex.split(done.stdout.splitlines()[-1])[1:]).stdout
    assert text.startswith("PASSED") and "with 95% of the multiply-adds" in text
    assert re.search(r"would have overflowed: .* reaches \d{2,3},\d{3}, .* 65,504.*scaled down", text)
