"""The files that lie beside an exported model, and the libraries that read them. Those stay offline."""

import importlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bf16conv.ir.graph import Model
from bf16conv.support.errors import Error, brief

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_PREPROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_READ = (
    "*_Dense/model.safetensors",
    *("config.json", "*_config.json", "*/config.json", "modules.json", "config_sentence_transformers.json"),
    *("tokenizer*", "*vocab*", "merges.txt", "*.model", "*.spm", "*_tokens*.json", "normalizer.json", "chat_template*"),
)


def library(name: str) -> Any:
    """A module of the extra `preprocess`."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it says that torch is missing
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Error(f"this needs {name}: in a clone of bf16conv, run pip install '.[preprocess]'") from error


@dataclass(frozen=True)
class Export:
    folder: Path | None  # None for a model in memory

    @classmethod
    def of(cls, model: Model) -> "Export":
        """A repository on the Hub keeps its models in onnx/, and the other files above that."""
        if not model.path:
            return cls(None)
        folder = Path(os.path.abspath(model.path)).parent
        is_inner = folder.name == "onnx" and not (cls(folder).has_tokenizer or cls(folder).has_preprocessor)
        return cls(folder.parent if is_inner and os.path.isfile(folder.parent / "config.json") else folder)

    @property
    def has_tokenizer(self) -> bool:
        return self._has(*_TOKENIZER_FILES)

    @property
    def has_preprocessor(self) -> bool:
        return self._has(*_PREPROCESSOR_FILES)

    def is_for(self, task: str) -> bool:
        """Whether config.json names such an architecture, as Wav2Vec2ForCTC is for "CTC"."""
        return f"For{task}" in str(self.settings().get("architectures"))

    def files(self) -> list[Path]:
        """Those that a check may read."""
        return [file for pattern in _READ for file in self.folder.glob(pattern)] if self.folder else []

    def settings(self, name: str = "config.json") -> dict[str, Any]:
        """Empty if there is no such file."""
        if not self.folder or not self._has(name):
            return {}
        try:
            content = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise Error(f"{self.folder / name}: cannot be read: {brief(error)}") from error
        return content if isinstance(content, dict) else {}

    def genai(self, *keys: str) -> Any:
        """Gives a setting of the model in onnxruntime-genai's configuration, or None."""
        found: Any = self.settings("genai_config.json")
        for key in ("model", *keys):
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def tokenizer(self) -> Any:
        tokenizer = self._loaded("AutoTokenizer", "tokenizer")
        # Without its vocabulary's file it still loads, and then reads every word as unknown.
        if len(tokenizer) <= len(set(tokenizer.all_special_tokens) | set(tokenizer.get_added_vocab())):
            raise Error(f"{self.folder}: its tokenizer cannot be loaded: it has no vocabulary, as in tokenizer.json")
        return tokenizer

    def image_processor(self) -> Any:
        library("PIL")
        return self._loaded("AutoImageProcessor", "image preprocessor")

    def feature_extractor(self) -> Any:
        return self._loaded("AutoFeatureExtractor", "feature extractor")

    def _has(self, *names: str) -> bool:
        return any(self.folder and os.path.isfile(self.folder / name) for name in names)

    def _loaded(self, loader: str, what: str) -> Any:
        transformers = library("transformers")
        try:
            return getattr(transformers, loader).from_pretrained(
                str(self.folder), local_files_only=True, trust_remote_code=False
            )
        except Exception as error:  # tokenizers raises the plain class
            cause = "it needs the folder's own code, which is never run" if "remote_code" in str(error) else None
            raise Error(
                f"{self.folder}: its {what} cannot be loaded: {cause or brief(error)}. "
                "Prepare the inputs yourself, with --data FILE.py:FUNCTION"
            ) from error
