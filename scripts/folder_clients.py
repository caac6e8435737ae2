"""Check that real clients load converted folders, and give what they give with the originals.

    cd build/clients
    python3 -m venv optimum && optimum/bin/pip install optimum-onnx onnxruntime sentence-transformers
    python3 -m venv genai && genai/bin/pip install onnxruntime-genai onnx onnx-ir torch transformers
    ONNXRUNTIME_NODE_INSTALL=skip npm install --prefix node @huggingface/transformers
    cd ../..
    python scripts/folder_clients.py build/clients [transformers_js|sentence_transformers|optimum|genai ...]

Optimum and onnxruntime-genai's builder need different releases of transformers, so each has an environment. Models are
downloaded by name, and the originals stay in build/clients/originals for the next run.
"""

import json
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx

import bf16conv

TEXTS = ["The cat sat on the mat.", "Half precision halves the size of a model."]
LIMIT = 0.01
QUIET = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

XENOVA = """
from huggingface_hub import hf_hub_download
for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "onnx/model.onnx"):
    hf_hub_download("Xenova/all-MiniLM-L6-v2", name, local_dir=folder)
"""
TRANSFORMERS_JS = """
import { env, pipeline } from "@huggingface/transformers";
const [host, cache, dtype, texts] = process.argv.slice(1);
Object.assign(env, { remoteHost: host, remotePathTemplate: "{model}/", cacheDir: cache, allowLocalModels: false });
const embed = await pipeline("feature-extraction", "repository", { dtype });
console.log(JSON.stringify((await embed(JSON.parse(texts), { pooling: "mean" })).tolist()));
"""
WITH_DENSE = """
import torch
from sentence_transformers import SentenceTransformer, models
torch.manual_seed(0)
name = "sentence-transformers/all-MiniLM-L6-v2"
encoder = models.Transformer(name)
SentenceTransformer(modules=[encoder, models.Pooling(384), models.Dense(384, 128)]).save(folder)
SentenceTransformer(folder, backend="onnx", model_kwargs={"export": True}).save(folder)
"""
SENTENCE_TRANSFORMERS = """
from sentence_transformers import SentenceTransformer
model = SentenceTransformer(folder, backend="onnx", model_kwargs={"file_name": file, "export": False})
assert model[0].auto_model.path.name == file.split("/")[-1]
print(json.dumps(model.encode(texts).tolist()))
"""
WHISPER = """
from optimum.exporters.onnx import main_export
main_export("openai/whisper-tiny", folder, task="automatic-speech-recognition-with-past", do_validation=False)
"""
OPTIMUM = """
import torch
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
torch.manual_seed(0)
model, heard = ORTModelForSpeechSeq2Seq.from_pretrained(folder), torch.randn(1, 80, 3000) / 2
first = model(input_features=heard, decoder_input_ids=torch.tensor([[50258, 50259, 50359]]), use_cache=True)
second = model(input_features=heard, decoder_input_ids=torch.tensor([[50363]]), past_key_values=first.past_key_values)
print(json.dumps([first.logits[0, -1].tolist(), second.logits[0, -1].tolist()]))
"""
SMOLLM2 = """
import subprocess, sys, tempfile
from huggingface_hub import snapshot_download
source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
with tempfile.TemporaryDirectory() as cache:
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source, "-o", folder, "-c", cache]
    subprocess.run([*builder, "-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"], check=True)
"""
GENAI = """
import onnxruntime_genai as genai
model = genai.Model(folder)
settings = genai.GeneratorParams(model)
settings.set_search_options(max_length=64)
generator = genai.Generator(model, settings)
generator.append_tokens(genai.Tokenizer(model).encode("The capital of France is"))
for _ in range(24):
    generator.generate_next_token()
print(json.dumps(generator.get_sequence(0).tolist()))
"""

Result = tuple[str, bool]


@dataclass(frozen=True)
class Clients:
    home: Path
    environment: str
    scratch: Path

    def original(self, name: str, recipe: str, **values: object) -> Path:
        """A copy to work on."""
        if not (kept := self.home / "originals" / name).exists():
            self._python(recipe, folder=self.scratch / "made", **values)
            kept.parent.mkdir(exist_ok=True)
            shutil.move(self.scratch / "made", kept)
        return shutil.copytree(kept, self.scratch / name)

    def answer(self, program: str, **values: object) -> tuple[Any, str]:
        """What the client computed, and what it logged."""
        done = self._python(program, **values)
        return json.loads(done.stdout.splitlines()[-1]), done.stderr

    def embed_in_node(self, host: str, dtype: str) -> Any:
        with TemporaryDirectory(dir=self.scratch) as cache:
            program = ["node", "--input-type=module", "-e", TRANSFORMERS_JS, host, cache, dtype, json.dumps(TEXTS)]
            return json.loads(_run(program, self.home / "node").stdout.splitlines()[-1])

    def _python(self, program: str, **values: object) -> subprocess.CompletedProcess[str]:
        given = f"import json; globals().update(json.loads({json.dumps(values, default=str)!r}))"
        return _run([str(self.home / self.environment / "bin" / "python"), "-c", given + program], self.scratch)


def _run(command: list[str], folder: Path) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, cwd=folder, env=os.environ | QUIET, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return done


def close(what: str, expected: Any, actual: Any) -> Result:
    """No difference at all would mean that the client loaded the original."""
    error = np.linalg.norm(np.subtract(expected, actual)) / np.linalg.norm(expected)
    return f"{what}: {error:.3%} off", bool(0 < error < LIMIT)


class _Silent(SimpleHTTPRequestHandler):
    def log_message(self, *arguments: Any) -> None:
        pass


@contextmanager
def served(folder: Path) -> Iterator[str]:
    """Over HTTP a client gets only the files that it asks for by name, as from the Hub."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Silent, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def transformers_js(clients: Clients) -> Iterator[Result]:
    folder = clients.original("xenova", XENOVA).rename(clients.scratch / "repository")

    def declare(entries: dict[str, int]) -> None:
        config = json.loads((folder / "config.json").read_text())
        config["transformers.js_config"] = {"use_external_data_format": entries}
        (folder / "config.json").write_text(json.dumps(config))

    with served(clients.scratch) as host:
        expected = clients.embed_in_node(host, "fp32")
        bf16conv.convert_folder(folder, beside=True, dtype="float16")
        yield close("--beside", expected, clients.embed_in_node(host, "fp16"))

        path = folder / "onnx" / "model.onnx"
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.onnx_data")
        declare({"model.onnx": 1})
        said = bf16conv.convert_folder(folder, beside=True, dtype="float16").to_dict()["diagnostics"]
        asked = {each["figures"]["model"]: each["figures"]["count"] for each in said if "count" in each["figures"]}
        try:
            clients.embed_in_node(host, "fp16")
            yield "the entry that the note asks for is not needed", False
        except RuntimeError:
            yield f"it fails without the entry that the note asks for: {asked}", bool(asked)
        declare({"model.onnx": 1} | asked)
        yield close("--beside, external data", expected, clients.embed_in_node(host, "fp16"))

        original = folder.rename(clients.scratch / "original")
        bf16conv.convert_folder(original, folder, dtype="float16")
        yield close("a new folder, external data", expected, clients.embed_in_node(host, "fp32"))


def sentence_transformers(clients: Clients) -> Iterator[Result]:
    folder = clients.original("dense", WITH_DENSE)

    def embed(folder: Path, file: str = "onnx/model.onnx") -> Any:
        return clients.answer(SENTENCE_TRANSFORMERS, folder=folder, file=file, texts=TEXTS)[0]

    expected = embed(folder)
    yield close("a new folder", expected, embed(bf16conv.convert_folder(folder, target="ort-cpu").output))
    bf16conv.convert_folder(folder, beside=True, dtype="float16")
    yield close("--beside", expected, embed(folder, "onnx/model_fp16.onnx"))


def optimum(clients: Clients) -> Iterator[Result]:
    folder = clients.original("whisper", WHISPER)
    result = bf16conv.convert_folder(folder, dtype="float16", external_data=True, no_verify=True).output
    (expected, _), (actual, log) = (clients.answer(OPTIMUM, folder=each) for each in (folder, result))
    yield close("a new folder, external data", expected, actual)
    yield f"{log.count('_fp16')} warning(s) about our names", "_fp16" not in log


def genai(clients: Clients) -> Iterator[Result]:
    folder = clients.original("smollm2", SMOLLM2, precision="fp32")
    expected = clients.answer(GENAI, folder=folder)[0]
    globs: list[str] = []
    for what, notes in (("a float32 cache", 1), ("the flags that the note offers", 0)):
        report = bf16conv.convert_folder(folder, dtype="float16", narrow_io=globs, no_verify=True)
        offers = [each["figures"] for each in report.to_dict()["diagnostics"] if each["code"] == "cache_is_cast"]
        globs = [glob for offer in offers for glob in offer["globs"]]
        is_same = clients.answer(GENAI, folder=report.output)[0] == expected
        yield (
            f"{what}: {'the same' if is_same else 'other'} tokens, {len(offers)} note(s)",
            is_same and len(offers) == notes,
        )

    folder = clients.original("smollm2_int4", SMOLLM2, precision="int4")
    (prompts := clients.scratch / "prompts.txt").write_text("\n".join(TEXTS))
    report = bf16conv.convert_folder(folder, data=prompts)
    # Its products round their inputs to int8, which turns any change into other tokens soon after the first.
    before, after = (clients.answer(GENAI, folder=each)[0][:6] for each in (folder, report.output))
    yield f"int4, from prompts: {report.verdict}, {before} and {after}", report.passed and before == after


CHECKS: dict[str, Callable[[Clients], Iterator[Result]]] = {
    check.__name__: check for check in (transformers_js, sentence_transformers, optimum, genai)
}


def main(home: str, *names: str) -> int:
    failures = 0
    for name in names or CHECKS:
        with TemporaryDirectory() as scratch:
            clients = Clients(Path(home).absolute(), "genai" if name == "genai" else "optimum", Path(scratch))
            for text, passed in CHECKS[name](clients):
                print(f"{'ok' if passed else 'FAILED':6} {name}, {text}", flush=True)
                failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
