"""Pictures and sound, prepared by the preprocessor that lies beside the model."""

import sys

import numpy as np
import pytest
import soundfile
from exports import codes, export, picture_export, reported, speech_export, write_json
from helpers import assert_refused, cli, parse
from PIL import Image

import bf16conv
from bf16conv.data.export import Export
from bf16conv.steps.continuation import token_rules

COLOURS = {"crimson": (255, 0, 0), "sea_green": (0, 255, 0), "2": (0, 0, 255)}


@pytest.fixture
def photos(tmp_path):
    for name, colour in COLOURS.items():
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (20, 12), colour).save(folder / "a.PNG")
        Image.new("RGB", (9, 30), colour).convert("P").save(folder / "b.gif")
        (folder / "._a.png").write_text("what macOS leaves")
    return tmp_path / "photos"


def fed(model, data):
    seen = []
    report = bf16conv.diff(model, model, data=data, metric=lambda outputs, batch: seen.append(batch) or 0.0)
    return seen[::2], report.to_dict()


def tone(path, rate, seconds=1, channels=1):
    wave = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, np.stack([wave * 2, wave * 0] if channels == 2 else [wave], 1), rate)
    return path


def test_pictures_are_sized_and_scaled_as_the_folder_says(photos, tmp_path):
    (batch,), _ = fed(picture_export(tmp_path / "export") / "model.onnx", photos)
    assert batch["label"].tolist() == ["2", "2", "crimson", "crimson", "sea_green", "sea_green"]
    expected = (np.array([COLOURS[name] for name in batch["label"]]) / 255 - 0.5) / 0.25
    assert np.allclose(batch["pixel_values"], np.broadcast_to(expected[..., None, None], (6, 3, 8, 8)), atol=1e-5)


def test_a_photograph_is_turned_upright(tmp_path):
    picture, exif = Image.new("RGB", (8, 8)), Image.Exif()
    picture.putpixel((0, 0), (255, 255, 255))
    exif[0x0112] = 3  # upside down
    picture.save(tmp_path / "a.png", exif=exif)
    (batch,), _ = fed(picture_export(tmp_path / "export") / "model.onnx", tmp_path / "a.png")
    assert batch["pixel_values"][0, 0].argmax() == 63


def test_subfolders_are_the_labels_and_a_damaged_classifier_fails(photos, tmp_path):
    good, damaged = picture_export(tmp_path / "good"), picture_export(tmp_path / "damaged", (1, 0, 2))
    gate = ("--data", photos, "--metric", "accuracy")
    done, found = reported(tmp_path, "convert", good, *gate)
    assert (found["model"]["verdict"], "accuracy 100.00% -> 100.00%" in done.stdout) == ("pass", True)
    done, found = reported(tmp_path, "diff", good, damaged, *gate)
    assert (done.exit_code, found["model"]["task"]["flips"]) == (1, 4)
    assert found["model"]["task"]["flipped"][0]["sample"] == str(photos / "crimson" / "a.PNG")


def test_faulty_pictures_and_labels_are_named(photos, tmp_path):
    command = ("convert", picture_export(tmp_path / "export"), "--data", photos)
    assert_refused(cli(*command, "--json", photos / "2" / "b.gif"), "overwrite")
    assert_refused(cli(*command, "--labels", "kind"), "has no labels 'kind'", "--labels label")
    (photos / "2" / "c.jpg").write_text("no picture")
    assert_refused(cli(*command), "c.jpg: cannot be prepared")
    tone(photos / "a.wav", 18000)
    assert_refused(cli(*command), "both pictures and sound")


def test_arrays_win_over_the_pictures_beside_them(photos, tmp_path):
    np.save(photos / "pixel_values.npy", pixels := np.ones((1, 3, 8, 8), np.float32))
    (batch,), _ = fed(picture_export(tmp_path / "export") / "model.onnx", photos)
    assert np.array_equal(batch["pixel_values"], pixels)


def test_sound_is_mixed_down_and_resampled(tmp_path):
    from transformers import AutoFeatureExtractor

    folder = speech_export(tmp_path / "export")
    wave = soundfile.read(tone(tmp_path / "clips" / "1.wav", 18000))[0]
    tone(tmp_path / "clips" / "2.flac", 22050, channels=2)
    tone(tmp_path / "clips" / "10.wav", 18000, seconds=2)
    batches, report = fed(folder / "encoder_model.onnx", tmp_path / "clips")
    expected = AutoFeatureExtractor.from_pretrained(folder)(wave, sampling_rate=18000, return_tensors="np")
    native, resampled, long = (batch["input_features"] for batch in batches)
    assert np.allclose(native, expected["input_features"], atol=1e-5)
    assert np.array_equal(long, native)
    assert np.abs(resampled - native)[..., 1:].max() < 0.02
    assert codes(report) == ["samples_cut_short"]
    assert [each["figures"]["count"] for each in report["diagnostics"]] == [3, 1]


def test_faulty_sound_is_named(photos, tmp_path):
    command = ("convert", speech_export(tmp_path / "export"), "--data")
    assert_refused(cli(*command, tone(tmp_path / "a.wav", 18000, seconds=0)), "a.wav: holds no sound")
    (tmp_path / "b.wav").write_text("no sound")
    assert_refused(cli(*command, tmp_path / "b.wav"), "b.wav: cannot be prepared")
    assert_refused(cli(*command, photos), "image preprocessor cannot be loaded")


RAMP = np.linspace(0, 255, 64).round().reshape(8, 8)


def inked(mode, ink):
    """Ink that is the thinner the higher RAMP is."""
    return Image.fromarray(np.stack([np.full((8, 8), ink), 255 - RAMP], -1).astype(np.uint8)).convert(mode)


@pytest.mark.parametrize(
    ("name", "picture", "expected"),
    [
        ("16.png", Image.fromarray((RAMP * 257).astype(np.uint16)), RAMP),
        ("dim.png", Image.fromarray((RAMP // 2 * 257).astype(np.uint16)), RAMP // 2),
        ("12.tif", Image.fromarray((RAMP * 16).astype(">u2")), RAMP),
        ("16.pgm", Image.fromarray((RAMP * 257).astype(np.uint16)), RAMP),
        ("unit.tif", Image.fromarray((RAMP / 255).astype(np.float32)), RAMP),
        ("past_one.tif", Image.fromarray((RAMP / 250).astype(np.float32)), RAMP),
        ("bytes.tif", Image.fromarray(RAMP.astype(np.float32)), RAMP),
        ("signed.tif", Image.fromarray((RAMP * 8 - 1000).astype(np.int32)), RAMP),
        ("ink.png", inked("RGBA", 0), RAMP),
        ("grey_ink.png", inked("LA", 0), RAMP),
        ("palette.png", inked("RGBA", 0).quantize(64, Image.Quantize.FASTOCTREE), RAMP),
        ("white_ink.png", inked("RGBA", 255), 255 - RAMP),
        ("cmyk.tif", Image.fromarray(RAMP.astype(np.uint8)).convert("CMYK"), RAMP),
        ("a.jfif", Image.fromarray(RAMP.astype(np.uint8)), RAMP),
        ("a.avif", Image.fromarray(RAMP.astype(np.uint8)), RAMP),
    ],
)
def test_a_picture_is_read_however_it_was_saved(name, picture, expected, tmp_path):
    picture.save(tmp_path / name)
    (batch,), _ = fed(picture_export(tmp_path / "export") / "model.onnx", tmp_path / name)
    is_lossy = name.startswith(("a.", "palette"))
    assert np.abs((batch["pixel_values"] * 0.25 + 0.5) * 255 - expected).max() < (20 if is_lossy else 1.1)


def test_the_report_counts_the_files_and_names_those_that_were_skipped(tmp_path):
    for name, options in (
        ("a.aiff", {}),
        ("b.opus", {"format": "OGG", "subtype": "OPUS"}),
        ("c.aif", {"format": "AIFF"}),
    ):
        (tmp_path / "clips").mkdir(exist_ok=True)
        soundfile.write(tmp_path / "clips" / name, np.sin(np.arange(8000) / 9), 16000, **options)
    for name in ("d.m4a", "metadata.csv", ".DS_Store"):
        (tmp_path / "clips" / name).touch()
    _, found = reported(tmp_path, "convert", speech_export(tmp_path / "export"), "--data", tmp_path / "clips")
    for report in found.values():
        said = {each["code"]: each["figures"] for each in report["diagnostics"]}
        assert (said["data_read"]["count"], said["data_skipped"]) == (3, {"files": [str(tmp_path / "clips" / "d.m4a")]})


def test_of_a_long_clip_only_the_start_is_read_or_it_is_refused(tmp_path, monkeypatch):
    soundfile.write(clip := tmp_path / "long.flac", np.zeros(200_000), 1000)
    lengths, read = [], soundfile.SoundFile.read
    monkeypatch.setattr(soundfile.SoundFile, "read", lambda *a, **k: lengths.append(len(got := read(*a, **k))) or got)
    assert "samples_cut_short" in codes(fed(speech_export(tmp_path / "export") / "encoder_model.onnx", clip)[1])
    model = parse("(float[batch, length] input_values) => (float[batch, length] y) { y = Relu (input_values) }")
    unlimited = export(
        tmp_path / "ctc", model, preprocessor_config={"feature_extractor_type": "Wav2Vec2FeatureExtractor"}
    )
    assert_refused(cli("convert", unlimited, "--data", clip), "long.flac", "limit of 120 seconds")
    assert lengths == [2000, 121_000]


def test_a_library_is_needed_only_for_files_of_its_kind(photos, tmp_path, monkeypatch):
    command = ("convert", picture_export(tmp_path / "export"), "--data", photos)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    assert cli(*command).exit_code == 0
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    assert_refused(cli(*command), "pip install '.[preprocess]'")


@pytest.mark.parametrize("language", ["hindi", "Hindi", "hi", "<|hi|>"])
def test_whispers_language_may_be_a_name(language, tmp_path):
    folder = speech_export(tmp_path / "export", language=language, lang_to_id={"<|en|>": 20, "<|hi|>": 21})
    assert token_rules(Export(folder)).opening == ((21,),)
    write_json(folder, generation_config={"language": "french", "lang_to_id": {"<|en|>": 20}})
    with pytest.raises(bf16conv.Error, match="'french'"):
        token_rules(Export(folder))
