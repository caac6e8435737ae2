"""Tiny export folders, with the tokenizer and preprocessor files that transformers would have written."""

import json

import numpy as np
from decoders import encoder, first_decoder, later_decoder, merged
from helpers import cli, parse, randn, saved, weight

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
WORDS = [*SPECIAL, "good", "bad", "film", "the", ",", "é", *(f"w{number}" for number in range(10, 50))]
ID = {word: number for number, word in enumerate(WORDS)}
NO_WORDS = [0, 1, 2, 3, ID[","]]


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def add_tokenizer(folder, *, marks=True, **settings):
    """A word a token. With `marks`, a text is set between [CLS] and [SEP]."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": ID[word], "content": word, "special": True, **flags} for word in SPECIAL],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]} if marks else None,
        "model": {"type": "WordLevel", "vocab": ID, "unk_token": "[UNK]"},
    }
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]", "unk_token": "[UNK]", **settings}
    write_json(folder, tokenizer=tokenizer, tokenizer_config=config)


def export(folder, model, **files):
    folder.mkdir(parents=True)
    saved(model, folder / "model.onnx")
    write_json(folder, **files)
    return folder


def text_export(folder, model, **files):
    add_tokenizer(export(folder, model, **files))
    return folder


def _on_tokens(result, body, shape="batch, length", **weights):
    inputs = ", ".join(f"int64[{shape}] {name}" for name in ("input_ids", "attention_mask", "token_type_ids"))
    return parse(f"({inputs}) => (float[] {result}) {{ {body} }}", **weights)


def embedder(seed=0, **options):
    body = "x = Gather (table, input_ids)  last_hidden_state = MatMul (x, w)"
    return _on_tokens("last_hidden_state", body, table=randn(50, 32, seed=seed), w=weight(32, 32), **options)


def text_classifier(good=1):
    """Counts "good" against "bad"."""
    table = np.zeros((50, 2), np.float32)
    table[ID["good"], good] = table[ID["bad"], 0] = 1
    body = "x = Gather (table, input_ids)  logits = ReduceSum <keepdims = 0> (x, one)"
    return _on_tokens("logits", body, table=table, one=np.array([1]))


def picture_export(folder, order=(0, 1, 2)):
    """Names a picture's strongest colour."""
    text = """(float[batch, 3, 8, 8] pixel_values) => (float[batch, 3] logits) {
        means = ReduceMean <axes = [2, 3], keepdims = 0> (pixel_values)  logits = MatMul (means, w) }"""
    preprocessor = {
        "image_processor_type": "ViTImageProcessor",
        "size": 8,
        "image_mean": [0.5] * 3,
        "image_std": [0.25] * 3,
    }
    config = {"id2label": {"0": "red, crimson", "1": "Sea green", "2": "blue"}}
    model = parse(text, w=np.eye(3, dtype=np.float32)[list(order)])
    return export(folder, model, config=config, preprocessor_config=preprocessor)


def speech_export(folder, *, seed=5, decoders=None, **generation):
    """Hears one second, as 6 frames of 32 bands."""
    folder.mkdir()
    text = """(float[batch, 32, 6] input_features) => (float[batch, 6, 32] last_hidden_state) {
        frames = Transpose <perm = [0, 2, 1]> (input_features)  last_hidden_state = MatMul (frames, w) }"""
    saved(parse(text, w=weight(32, 32, seed=seed)), folder / "encoder_model.onnx")
    for name, model in (decoders or {"decoder_model_merged": merged()}).items():
        saved(model, folder / f"{name}.onnx")
    extractor = {"feature_size": 32, "sampling_rate": 18000, "hop_length": 3000, "chunk_length": 1, "n_fft": 1000}
    write_json(
        folder,
        preprocessor_config={"feature_extractor_type": "WhisperFeatureExtractor", **extractor},
        generation_config={"decoder_start_token_id": 7, "max_length": 9, "suppress_tokens": NO_WORDS, **generation},
    )
    add_tokenizer(folder)
    return folder


def encoder_decoder(folder, **models):
    folder.mkdir()
    parts = {
        "encoder_model": encoder(),
        "decoder_model": first_decoder(),
        "decoder_with_past_model": later_decoder(),
        "decoder_model_merged": merged(),
    }
    for name, model in (parts | models).items():
        if model:
            saved(model, folder / f"{name}.onnx")
    write_json(folder, config={"decoder_start_token_id": 7})
    return folder


def reported(tmp_path, *arguments):
    """A command's result and its JSON report; of a folder, the models' reports by name."""
    done = cli(*arguments, "--json", path := tmp_path / "report.json")
    assert done.exit_code in {0, 1}, done.output
    found = json.loads(path.read_text())
    return done, {
        model["name"].removesuffix(".onnx"): model for model in found["models"]
    } if "models" in found else found


def codes(report):
    """Without the note that any raw data gets."""
    return [each["code"] for each in report["diagnostics"] if each["code"] != "data_read"]
