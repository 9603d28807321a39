"""Folders stand in for the kernel's control groups."""

import os
from math import inf

import pytest

from fgvc._support import machine

V1 = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/\n1:name=systemd:/\n0::/\n"
V1_PERIOD = {"cpu/cpu.cfs_period_us": 100000}
CASES = {
    "no control groups": (None, {}, 64, inf),
    "version 2, unlimited": ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, 64, inf),
    "version 2, a container": ("0::/\n", {"cpu.max": "150000 100000", "memory.max": 99}, 2, 99),
    "version 2, a unit in a slice": (
        "0::/a.slice/b.service\n",
        {
            "a.slice/cpu.max": "300000 100000",
            "a.slice/memory.max": 99,
            "a.slice/b.service/cpu.max": "max 100000",
            "a.slice/b.service/memory.max": "max",
            "a.slice/b.service/memory.high": 80,
        },
        3,
        80,
    ),
    "version 1, unlimited": (V1, V1_PERIOD | {"cpu/cpu.cfs_quota_us": -1}, 64, inf),
    "version 1, a container": (
        V1,
        V1_PERIOD | {"cpu/cpu.cfs_quota_us": 50000, "memory/memory.limit_in_bytes": 99},
        1,
        99,
    ),
    "version 1, seen from the host": (
        V1,
        {
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/docker/abc/memory.limit_in_bytes": 9,
        },
        64,
        9,
    ),
}


@pytest.mark.parametrize(("memberships", "files", "cores", "memory"), CASES.values(), ids=CASES)
def test_the_tightest_limit_holds(memberships, files, cores, memory, tmp_path, monkeypatch):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    if memberships:
        (tmp_path / "memberships").write_text(memberships)
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(machine, "_cpu_quota", machine._cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    assert (machine.usable_cores(), machine.memory_quota()) == (cores, memory)
