"""Time and peak memory of whole processes. Needs Linux."""

import os
import signal
import statistics
import subprocess
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

Command = Sequence[object]
PATIENCE = 600  # seconds
ENVIRONMENT = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    failed: bool

    def __str__(self) -> str:
        return f"{'fails after ' if self.failed else ''}{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


def cost(command: Command, allowed: Collection[int] = (0,)) -> Cost:
    """A child's peak starts at its parent's, so the caller must stay small. `allowed` are exit codes."""
    start = time.perf_counter()
    child = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=ENVIRONMENT
    )
    (watchdog := threading.Timer(PATIENCE, os.kill, [child.pid, signal.SIGKILL])).start()
    _, status, usage = os.wait4(child.pid, 0)
    watchdog.cancel()
    return Cost(
        time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, os.waitstatus_to_exitcode(status) not in allowed
    )


def side_by_side(commands: Mapping[str, Command], rounds: int) -> dict[str, Cost]:
    """The commands take turns. Gives each one's median time and highest peak."""
    runs = [{name: cost(command) for name, command in commands.items()} for _ in range(rounds)]
    return {
        name: Cost(
            statistics.median(run[name].seconds for run in runs),
            max(run[name].megabytes for run in runs),
            any(run[name].failed for run in runs),
        )
        for name in commands
    }
