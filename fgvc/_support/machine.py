"""What this process may use of the machine."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from math import ceil, inf
from pathlib import Path

_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Containers and `taskset` allow fewer cores than libraries count for their thread pools."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return ceil(min(cores, _cpu_quota()))


def memory_quota() -> float:
    """The bytes that a container or a systemd unit allows, or else infinity."""
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    found = (_numbers(group, name) for group in _groups("memory") for name in names)
    return min((numbers[0] for numbers in found if numbers), default=inf)


@cache
def _cpu_quota() -> float:
    found = (
        _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for group in _groups("cpu")
    )
    return min((numbers[0] / numbers[1] for numbers in found if numbers), default=inf)


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, whose limits hold too.

    Version 1 has a tree for each controller, and version 2 has one tree with no name. A container
    may see its own group as the root, and then the folders below that do not exist.
    """
    with suppress(OSError):
        for line in os.fsdecode(_MEMBERSHIPS.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                tree, own = _GROUPS / (controllers and controller), Path(path.lstrip("/"))
                yield from (tree / group for group in (own, *own.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Empty where these files set no limit: they are absent, or say `max` or -1."""
    try:
        words = [word for name in names for word in (group / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(map(str.isdecimal, words)) else []
