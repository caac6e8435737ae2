"""A runtime with faults of our choosing. It has a module of its own, since its process must import it."""

import os
import sys
import time
from pathlib import Path

from bf16conv.backends.onnxruntime import OnnxRuntime
from bf16conv.backends.runtime import Program


class Faulty(OnnxRuntime):
    """ONNX Runtime on the CPU. A fault that starts with `always` shows in float32 too."""

    def __init__(self, fault):
        super().__init__("faulty", "CPU", "nothing to install")
        self.fault = fault

    def load(self, path, samples):
        content = Path(path).read_bytes()
        applies = b"bf16conv.dtype" in content or (self.fault.startswith("always") and b"MatMul" in content)
        if self.fault == "finds no GPU":
            raise RuntimeError("CUDA failure 100: no CUDA-capable device is detected")
        if applies and self.fault == "hangs at loading":
            time.sleep(60)
        return _Program(super().load(path, samples), self.fault.removeprefix("always ") if applies else None)


class _Program(Program):
    def __init__(self, sound, fault):
        self.sound, self.fault = sound, fault

    def machine(self):
        return self.sound.machine()

    def run(self, feed):
        print("runtimes write to stdout", flush=True)
        if self.fault == "crashes":
            os.abort()
        if self.fault == "hangs":
            time.sleep(60)
        return {name: held * (2 if self.fault == "doubles" else 1) for name, held in self.sound.run(feed).items()}


def telemetry_after_loading():
    """The switch must be set by the time that any provider is imported."""
    from bf16conv.backends.onnxruntime import import_onnxruntime

    assert "onnxruntime" not in sys.modules
    import_onnxruntime()
    return os.environ["ORT_DISABLE_TELEMETRY"]
