"""Ties a report to the files and the data that it is about."""

from collections.abc import Mapping
from datetime import UTC, datetime

import bf16conv
from bf16conv.ir.graph import Model
from bf16conv.report.data import Proof
from bf16conv.support.diagnostics import FrozenDict
from bf16conv.support.files import current_sha256
from bf16conv.verify.evaluator import Evaluator


def prove(evaluator: Evaluator, converted: Mapping[str, str]) -> Proof:
    return Proof(
        original=hash_model(evaluator.original),
        converted=FrozenDict(converted),
        data=evaluator.data_digest,
        version=bf16conv.__version__,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def hash_model(model: Model | None) -> Mapping[str, str]:
    """Gives the SHA-256 of each of its files, or nothing if it has none or one has changed since it was read."""
    if not (model and model.path):
        return FrozenDict()
    files = {model.path.name: (model.path, model.stamp)}
    files |= {each.location: (each.file, each.stamp) for each in model.weights() if each.file and each.is_external}
    found = {name: current_sha256(*file) for name, file in files.items()}
    return FrozenDict({name: digest for name, digest in found.items() if digest} if all(found.values()) else {})
