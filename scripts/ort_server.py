"""Answers a probing script from inside another Python, which needs only numpy and onnxruntime.

That Python may be an ARM64 one under QEMU, or have the WebGPU plugin, which is then used.
"""

import importlib.util
import os
import pickle
import platform
import subprocess
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")

import onnxruntime as ort

Registry = list[tuple[str, tuple[int, int], dict[str, list[str]]]]  # each kernel's op, opsets and types


def registry(provider: str) -> Registry:
    from onnxruntime.capi._pybind_state import get_all_opkernel_def

    kernels = (kernel for kernel in get_all_opkernel_def() if kernel.provider == provider)
    return [
        (f"{k.domain}::{k.op_name}".removeprefix("::"), tuple(k.version_range), dict(k.type_constraints))
        for k in kernels
    ]


class Remote:
    """Calls the methods of a Runtime that lives in `python`. After a crash it starts another."""

    def __init__(self, python: str) -> None:
        self._command = [python, __file__]
        self._process: subprocess.Popen[bytes] | None = None

    def __call__(self, method: str, *arguments: Any) -> Any:
        """None if the runtime refuses, or crashes."""
        pipe = subprocess.PIPE
        process = self._process = self._process or subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
        )
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps((method, arguments)))
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError):
            self._process = None
            return None


class Runtime:
    def __init__(self, *, on_cpu: bool = False) -> None:
        self._devices = []
        if not on_cpu and importlib.util.find_spec("onnxruntime_ep_webgpu"):
            plugin = importlib.import_module("onnxruntime_ep_webgpu")
            ort.register_execution_provider_library("webgpu", plugin.get_library_path())
            self._devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()][:1]

    def __call__(self, method: str, *arguments: Any) -> Any:
        """None if the runtime refuses."""
        try:
            return getattr(self, method)(*arguments)
        except Exception:  # its exceptions share no base class
            return None

    def refusal(self, model: bytes) -> str:
        try:
            self.session(model)
        except Exception as error:
            return str(error)
        return ""

    def describe(self) -> dict[str, str]:
        plugin = {"webgpu": self._devices[0].ep_metadata["version"]} if self._devices else {}
        return {"onnxruntime": ort.__version__, "machine": platform.machine(), **plugin}

    registry = staticmethod(registry)

    def on_the_cpu(self, model: bytes) -> list[str]:
        """The ops that a default session leaves to the CPU provider."""
        parts = self.session(model).get_provider_graph_assignment_info()
        return [node.op_type for part in parts if part.ep_name == "CPUExecutionProvider" for node in part.get_nodes()]

    def run(self, model: bytes, feed: dict[str, Any]) -> list[Any]:
        quiet = ort.RunOptions()
        quiet.log_severity_level = 4
        return list(self.session(model).run(None, feed, quiet))

    def session(self, model: bytes | str) -> Any:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if self._devices:
            options.add_provider_for_devices(self._devices, {})
        return ort.InferenceSession(model, options, enable_fallback=False)


def serve() -> None:
    answers, runtime = os.fdopen(os.dup(1), "wb"), Runtime()
    os.dup2(2, 1)
    with os.fdopen(0, "rb") as requests:
        while requests.peek(1):
            method, arguments = pickle.load(requests)
            answers.write(pickle.dumps(runtime(method, *arguments)))
            answers.flush()


if __name__ == "__main__":
    serve()
