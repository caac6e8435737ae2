"""The accuracy report, and its JSON form."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from bf16conv.compare.blame import Culprit
from bf16conv.compare.comparison import Comparison
from bf16conv.compare.gate import Gate
from bf16conv.compare.layers import Layer
from bf16conv.compare.metrics import OutputError
from bf16conv.files import StrPath, write_text

FORMAT_VERSION = 1
Verdict = Literal["pass", "warn", "fail", "unverified"]


@dataclass(kw_only=True, repr=False)
class Report:
    """How far a converted model is from its original. It is not built directly; see docs/report.md."""

    _fp32: str
    _bf16: str
    _engine: str | None
    _gate: Gate
    _synthetic: bool = False
    _inputs: list[Path] = field(default_factory=list)  # which saving must not overwrite
    _comparison: Comparison = field(default_factory=Comparison)
    _failures: list[str] = field(default_factory=list)
    _warnings: list[str] = field(default_factory=list)
    _conversion: dict[str, Any] | None = None
    _reasons: dict[str, str] = field(default_factory=dict)  # for each node's precision, by id
    _tuning: dict[str, Any] | None = None

    @property
    def verdict(self) -> Verdict:
        if self._failures:
            return "fail"
        return "unverified" if not self.outputs else "warn" if self._warnings else "pass"

    @property
    def passed(self) -> bool:
        """The models were compared, and nothing failed."""
        return self.verdict in {"pass", "warn"}

    @property
    def findings(self) -> list[str]:
        """What failed, then what warns."""
        return [*self._failures, *self._warnings]

    @property
    def outputs(self) -> list[OutputError]:
        return self._comparison.outputs

    @property
    def layers(self) -> list[Layer]:
        return self._comparison.layers

    @property
    def culprits(self) -> list[Culprit]:
        return self._comparison.culprits

    def to_dict(self) -> dict[str, Any]:
        """As strict JSON data: an infinite figure is None."""
        return dict(_strict(self._content()))

    def save_json(self, path: StrPath) -> None:
        write_text(path, json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n", self._inputs)

    def save_html(self, path: StrPath) -> None:
        """One page that works offline."""
        from bf16conv.report.page import render

        write_text(path, render(self._content()), self._inputs)

    def __str__(self) -> str:
        from bf16conv.report.terminal import as_text

        return as_text(self._content())

    def __repr__(self) -> str:
        return f"<Report {self.verdict}: {', '.join(f'{o.name!r} rel_l2={o.rel_l2}' for o in self.outputs)}>"

    def _repr_html_(self) -> str:
        from bf16conv.report.page import render_framed

        return render_framed(self._content())

    def _content(self) -> dict[str, Any]:
        gate, found = self._gate, self._comparison
        forgivable = found.crash is None and all(output.rel_l2 != math.inf for output in self.outputs)
        return {
            "format_version": FORMAT_VERSION,
            "verdict": self.verdict,
            "findings": self.findings,
            "fp32": self._fp32,
            "bf16": self._bf16,
            "engine": self._engine,
            "batches": found.batches,
            "synthetic": self._synthetic,
            "metric": gate.metric,
            "tolerance": dict(gate.limits),
            "passing_tolerance": gate.worst(self.outputs) if forgivable else None,
            "outputs": [asdict(output) for output in self.outputs],
            "first_non_finite": found.first_non_finite,
            "culprits": [asdict(culprit) for culprit in self.culprits],
            "layers": [asdict(layer) | {"reason": self._reasons.get(layer.node)} for layer in self.layers],
            "conversion": self._conversion,
            "tuning": self._tuning,
        }


def _strict(data: Any) -> Any:
    if isinstance(data, dict):
        return {str(key): _strict(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_strict(item) for item in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
