"""Real inputs for the reference models: English text, photographs, printed pages and speech."""

import io
import pydoc_data.topics
import subprocess
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import skimage.data
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy import signal
from scipy.io import wavfile
from transformers import AutoTokenizer

Feed = dict[str, Any]
BATCHES = 8  # the first half tunes, and the second half tests
_PHOTOGRAPHS = ("astronaut", "coffee", "chelsea", "rocket", "retina", "camera", "brick", "coins")


def paragraphs() -> list[str]:
    """From the language reference that comes with Python, in a seeded order."""
    blocks = {" ".join(block.split()) for topic in pydoc_data.topics.topics.values() for block in topic.split("\n\n")}
    found = sorted(block for block in blocks if block[:1].isupper() and block.endswith(".") and len(block) > 150)
    return [found[index] for index in np.random.default_rng(0).permutation(len(found))]


def sentences(repository: str, names: Sequence[str]) -> Iterator[Feed]:
    """Eight at a time, padded to 128 tokens."""
    tokenizer, texts = AutoTokenizer.from_pretrained(repository), paragraphs()
    for start in range(0, 8 * BATCHES, 8):
        batch = tokenizer(texts[start : start + 8], padding="max_length", truncation=True, max_length=128)
        yield {name: np.array(batch[name], np.int64) for name in names}


def running_text(repository: str, tokens: int) -> Iterator[Feed]:
    """Half as many batches as the others, since a language model's outputs are large."""
    ids = AutoTokenizer.from_pretrained(repository).encode(" ".join(paragraphs()[:100]), verbose=False)
    for row in np.array(ids[: tokens * BATCHES // 2], np.int64).reshape(-1, 1, tokens):
        yield {"input_ids": row}


def _channels_first(image: Image.Image, mean: Sequence[float], deviation: Sequence[float]) -> Any:
    return np.moveaxis((np.asarray(image.convert("RGB")) / 255 - mean) / deviation, 2, 0).astype(np.float32)


def photographs() -> Iterator[Any]:
    """Four crops of each of scikit-image's."""
    for name in _PHOTOGRAPHS:
        photograph = Image.fromarray(getattr(skimage.data, name)())
        crops = (ImageOps.fit(photograph, (224, 224), bleed=bleed) for bleed in (0, 0.07, 0.14, 0.21))
        yield np.stack([_channels_first(crop, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)) for crop in crops])


def pages(width: int, lines: int) -> Iterator[Any]:
    """Black print on white, at 48 pixels a line."""
    for text in paragraphs():
        page = Image.new("L", (width, 48 * lines), 255)
        for number, line in enumerate(textwrap.wrap(text, width // 16)[:lines]):
            ImageDraw.Draw(page).text((8, 48 * number + 24), line, 0, ImageFont.load_default(29), anchor="lm")
        yield _channels_first(page, [0.5], [0.5])


def speech() -> Iterator[Any]:
    """Overlapping frames of what espeak-ng says, at 16 kHz, between pauses and over a little noise."""
    for seed, text in enumerate(paragraphs()[:BATCHES]):
        said = subprocess.run(["espeak-ng", "--stdout"], input=text[:150].encode(), stdout=subprocess.PIPE, check=True)
        rate, samples = wavfile.read(io.BytesIO(said.stdout))
        audio = np.pad(signal.resample_poly(samples / 2**15, 16_000, rate), 6000)
        audio += 0.003 * np.random.default_rng(seed).standard_normal(len(audio))
        yield np.array([audio[start : start + 576] for start in range(0, len(audio) - 576, 512)], np.float32)
