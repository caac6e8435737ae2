"""Convert a float32 ONNX model to bfloat16 or float16, and check the result by emulation or on a real runtime.

The names in `__all__` are the public API. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bf16conv.api.functions import Session, convert, convert_folder, convert_project, diff, run, tune
    from bf16conv.api.reports import FolderReport, ProjectReport, Report
    from bf16conv.api.results import Conversion, Tuning
    from bf16conv.config.rules import NodeInfo, Rule
    from bf16conv.support.errors import Error

__all__ = [
    "Conversion",
    "Error",
    "FolderReport",
    "NodeInfo",
    "ProjectReport",
    "Report",
    "Rule",
    "Session",
    "Tuning",
    "convert",
    "convert_folder",
    "convert_project",
    "diff",
    "run",
    "tune",
]
__version__ = "0.3.0"

_HOMES = {
    **dict.fromkeys(
        ("Session", "convert", "convert_folder", "convert_project", "diff", "run", "tune"), "api.functions"
    ),
    **dict.fromkeys(("FolderReport", "ProjectReport", "Report"), "api.reports"),
    **dict.fromkeys(("NodeInfo", "Rule"), "config.rules"),
    **dict.fromkeys(("Conversion", "Tuning"), "api.results"),
    "Error": "support.errors",
}

if not TYPE_CHECKING:  # onnx takes most of a second to import, and `bf16conv --help` needs none of it

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'bf16conv' has no attribute {name!r}")
        return getattr(importlib.import_module(f"bf16conv.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
