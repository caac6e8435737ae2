"""Sentences for a text encoder, or prompts for a decoder. Needs tokenizers.

    EXPORT=smollm2 bf16conv convert smollm2 --data examples/loaders/text.py:batches

Set TEXT to a file of your own, with one text a line. Keys that are no input of the model do no harm.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer

SAMPLES = ["The history of the city begins", "To bake a loaf of bread, first"]


def batches() -> Iterator[dict[str, list[list[int]]]]:
    tokenizer = Tokenizer.from_file(str(Path(os.environ["EXPORT"], "tokenizer.json")))
    lines = Path(os.environ["TEXT"]).read_text("utf-8-sig").splitlines() if "TEXT" in os.environ else SAMPLES
    for encoded in map(tokenizer.encode, filter(None, lines)):
        yield {
            "input_ids": [encoded.ids],
            "attention_mask": [encoded.attention_mask],
            "token_type_ids": [encoded.type_ids],
        }
