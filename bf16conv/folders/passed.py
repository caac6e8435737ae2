"""Remembers which models of a project have passed, and on what, so that an unchanged one is not checked again.

It is only a cache. One that is missing, damaged or from another version makes everything run.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import bf16conv
from bf16conv.report.data import Row
from bf16conv.support.files import current_sha256, write_text

Hashes = dict[str, str | None]  # by path, relative to the project file


class Passed:
    def __init__(self, project: Path) -> None:
        self.path = project.with_name(f".{project.stem}.passed.json")
        self._earlier: dict[str, Any] = {}
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (stored := json.loads(self.path.read_bytes()))["version"] == bf16conv.__version__:
                self._earlier = dict(stored["models"])

    def hashes(self, files: Iterable[Path]) -> Hashes:
        return {Path(os.path.relpath(file, self.path.parent)).as_posix(): current_sha256(file) for file in files}

    def find(self, key: str, inputs: Hashes) -> list[Row] | None:
        """Gives the earlier rows if no input is new, and every input and result is as it was."""
        with suppress(KeyError, TypeError, AttributeError):
            files = self._earlier[key]["files"]
            if inputs.items() <= files.items() and files == self.hashes(self.path.parent / name for name in files):
                rows = [Row(**each)._replace(skipped=True) for each in self._earlier[key]["rows"]]
                return rows if rows and all(row.verdict in {"pass", "warn"} for row in rows) else None
        return None

    def add(self, key: str, files: Hashes, rows: Iterable[Row], *, keeping: Iterable[str]) -> None:
        self._earlier[key] = {"files": files, "rows": [row._asdict() for row in rows]}
        models = {each: self._earlier[each] for each in (*keeping, key) if each in self._earlier}
        write_text(self.path, json.dumps({"version": bf16conv.__version__, "models": models}), ())
