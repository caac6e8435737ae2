"""Sentences for a text encoder, or prompts for a decoder. Needs transformers.

    EXPORT=smollm2 bf16conv convert smollm2 --data examples/loaders/text.py:batches

Set TEXT to a file of your own, with one text a line. Keys that are no input of the model do no harm.
An export that holds its tokenizer takes that file as it is, and chats too. Adapt this for a bare model.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from transformers import AutoTokenizer

SAMPLES = ["The history of the city begins", "To bake a loaf of bread, first"]


def batches() -> Iterator[Mapping[str, object]]:
    tokenizer = AutoTokenizer.from_pretrained(os.environ["EXPORT"], local_files_only=True)
    lines = Path(os.environ["TEXT"]).read_text("utf-8-sig").splitlines() if "TEXT" in os.environ else SAMPLES
    for line in filter(None, lines):
        yield tokenizer(line, truncation=True, return_token_type_ids=True, return_tensors="np")
