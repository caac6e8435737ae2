"""How much more memory this process can really have."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller's name: the file with the limit, and the statistic of what cannot be reclaimed.
_VERSIONS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def free_memory() -> int:
    """Gives the least of what the machine has free and what each container around the process still allows."""
    return max(min([psutil.virtual_memory().available, *_left_in_containers()]), 0)


def _left_in_containers() -> Iterator[int]:
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _VERSIONS:
            limit, used = _VERSIONS[controller]
            for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
                folder = _CGROUPS / controller / group
                with suppress(OSError, ValueError, KeyError):  # no limit there, or the word "max"
                    statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield int((folder / limit).read_text()) - int(statistics[used])
