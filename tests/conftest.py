import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import pytest
from helpers import mlp

import bf16conv


@pytest.fixture(autouse=True)
def no_real_loads(request, monkeypatch):
    """Each costs a process, so only the tests marked `loads` try the installed runtimes."""
    if not request.node.get_closest_marker("loads"):
        monkeypatch.setattr("bf16conv.pipeline.load_check._try", lambda *arguments: None)
        monkeypatch.setattr("bf16conv.verify.evaluator.Evaluator._can_measure", lambda *arguments: False)


@pytest.fixture(scope="session")
def webgpu():
    """The engine's name. CI sets REQUIRE_WEBGPU, so that these tests cannot be skipped there."""
    try:
        bf16conv.Session(mlp(), engine="ort-webgpu")
    except bf16conv.Error as error:
        if os.environ.get("REQUIRE_WEBGPU"):
            raise
        pytest.skip(f"run `make lavapipe` for a software GPU: {error}")
    return "ort-webgpu"
