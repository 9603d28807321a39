"""The server and `fgvc-classify` far past their usual load, each as a real process."""

import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import cv2
import numpy as np
import psutil

from fgvc.bundle import Bundle
from fgvc.errors import FgvcError
from fgvc_bench.harness.client import arrive, client_processes, generate_load, status_of
from fgvc_bench.harness.serving import running_server
from fgvc_bench.harness.timing import percentiles
from fgvc_bench.harness.uploads import generated_uploads
from fgvc_bench.report.sections import Section

T = TypeVar("T")

_OVERLOAD = 10
_CONNECTIONS = 16
_CHECKPOINTS = 4
_ON_CPU = "--device", "cpu"


def measure_overload(
    pool: ProcessPoolExecutor, bundle: Bundle, bodies: Sequence[bytes], seconds: float, rounds: int
) -> Section:
    """Each round finds the capacity, and then sends ten times that."""
    rows = []
    with running_server(bundle.folder, "--timeout", seconds / 2) as server:
        load = partial(generate_load, pool, client_processes(), server.url, bodies)
        # The server refuses a queue of `seconds` / 4. Saturating it must take under half of that.
        connections = int(load(2, 1).per_second * seconds / 8)
        saturate = partial(load, min(max(connections, 2), _CONNECTIONS))
        before, _, failures = saturate(seconds / 2)
        if failures:
            raise FgvcError("This model is too slow for so short a round. Increase --seconds.")
        for _ in range(rounds):
            begin, count = time.time() + 1, round(_OVERLOAD * before * seconds)
            flood, probes = pool.submit(arrive, server.url, bodies, count, begin, seconds), []
            while not flood.done():
                started = time.perf_counter()
                probes.append((status_of(server.url, "/readyz"), time.perf_counter() - started))
                time.sleep(0.2)
            replies, after = flood.result(), saturate(seconds / 2)
            answered = [reply for reply in replies if reply.status == 200]
            rate = sum(begin + 1 < r.time <= begin + seconds for r in answered) / (seconds - 1)
            refused = [reply.seconds for reply in replies if reply.status == 503]
            rows.append(
                {
                    "Capacity/s": (capacity := (before + after.per_second) / 2),
                    "Sent/s": count / seconds,
                    "Answered/s": rate,
                    "% of capacity": 100 * rate / capacity,
                    **(percentiles([reply.seconds for reply in answered], 99) if answered else {}),
                    "Refused": len(refused),
                    "Refusal, median ms": 1000 * median(refused or [0]),
                    "Other errors": len(replies) - len(answered) - len(refused),
                    "Failed probes": sum(status != 200 for status, _ in probes),
                    "Slowest probe ms": 1000 * max(took for _, took in probes),
                    "Failed afterwards": after.failures,
                }
            )
            before = after.per_second
    note = (
        f"Random arrivals for {seconds:g} s, with --timeout {seconds / 2:g}. The capacity is the "
        "mean of the saturated rates just before and after. The load generator shares the cores."
    )
    return Section(title=f"At {_OVERLOAD} times the capacity", notes=[note], rows=rows)


def measure_endurance(
    pool: ProcessPoolExecutor, bundle: Bundle, requests: int, scratch: Path
) -> Section:
    bodies, rows = generated_uploads(96, 72), []
    bodies[::16] = [body[:900] for body in bodies[::16]]
    (temporary := scratch / "temporary").mkdir()
    for workers in 1, 2:
        flags = "--workers", workers, *_ON_CPU
        with running_server(
            bundle.folder, *flags, environment={"TMPDIR": str(temporary)}
        ) as server:
            done = 0
            for checkpoint in range(_CHECKPOINTS + 1):
                while done <= requests * checkpoint / _CHECKPOINTS:
                    traffic = generate_load(pool, 1, server.url, bodies, _CONNECTIONS, 1)
                    done += len(traffic.latencies)
                time.sleep(0.2)  # for the connections to close
                rows.append(
                    {
                        "Workers": workers,
                        "Requests, at least": done,
                        "Resident MB": server.resident_megabytes(),
                        "Open files": sum(p.num_fds() for p in server.family()),
                        "Temporary files": len(list(temporary.rglob("*"))),
                    }
                )
    note = "Small JPEGs and a model that costs nothing. One upload in 16 is cut short."
    return Section(title="Endurance", notes=[note], rows=rows)


def measure_large_uploads(bundle: Bundle) -> Section:
    noise = np.random.default_rng(0).integers(256, size=(4500, 4500, 3), dtype=np.uint8)
    heavy = cv2.imencode(".bmp", noise)[1].tobytes()
    vast = cv2.imencode(".png", np.zeros((15_800, 15_800, 3), np.uint8))[1].tobytes()
    cases = {
        "BMP of 58 MiB": (heavy, 40),
        "The same, cut short": (heavy[:-999], 40),
        "PNG of 250 MP": (vast, 6),
        "JPEG of 12 MP": (generated_uploads(4000, 3000, 1)[0], 200),
    }
    rows = []
    for name, (body, count) in cases.items():
        with (
            running_server(bundle.folder, *_ON_CPU) as server,
            ThreadPoolExecutor(count) as clients,
        ):
            post = partial(status_of, server.url, "/classify")
            replies = clients.map(post, [body] * count)
            statuses, peak = _watched(server.process.pid, partial(Counter[int], replies))
        counts = ", ".join(f"{n} x {status}" for status, n in sorted(statuses.items()))
        rows.append({"Upload": name, "At once": count, "Replies": counts, "Peak MB": peak})
    return Section(title="Large uploads at once", notes=["With the default limits."], rows=rows)


def measure_folders(bundle: Bundle, most: int, scratch: Path) -> Section:
    rows: list[dict[str, Any]] = []
    (photo := scratch / "photo.jpg").write_bytes(generated_uploads(96, 72, 1)[0])
    for count in most // 10, most:
        root = scratch / f"{count}-files"
        for number in range(count):
            (folder := root / str(number // 1000)).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.jpg").symlink_to(photo)
        started, words = (
            time.perf_counter(),
            [bundle.folder, root, "--out", f"{root}.csv", *_ON_CPU],
        )
        job = subprocess.Popen([sys.executable, "-m", "fgvc", *map(str, words)])
        code, peak = _watched(job.pid, job.wait)
        if code:
            raise FgvcError("fgvc-classify failed. Its error is above.")
        seconds = time.perf_counter() - started
        rows.append({"Files": count, "Files/s": count / seconds, "Peak MB": peak})
    note = "Small JPEGs and a model that costs nothing, to CSV. Starting up is included."
    return Section(title="fgvc-classify on many files", notes=[note], rows=rows)


def _watched(pid: int, work: Callable[[], T]) -> tuple[T, float]:
    """With the most MB that a process was seen to hold meanwhile."""
    process, peak = psutil.Process(pid), 0
    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        while not working.done():
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    return working.result(), peak / 1e6
