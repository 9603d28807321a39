"""Upper bounds on a server's throughput: the model alone, and decoding alone."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import cycle

from fgvc._support.machine import usable_cores
from fgvc.bundle.manifest import Manifest
from fgvc.bundle.probes import probe_images
from fgvc.runtimes.base import Runtime
from fgvc_bench.harness.stages import first_call


def sustained_rate(runtime: Runtime, seconds: float) -> float:
    """Images/s in full batches, with as many callers as keep the device busy."""
    size = runtime.file.graph.size
    call = partial(runtime.run, probe_images(runtime.max_batch, size, size))
    with ThreadPoolExecutor(runtime.concurrency) as threads:
        rates = threads.map(partial(calls_per_second, call), [seconds] * runtime.concurrency)
        return runtime.max_batch * sum(rates)


def decoding_rate(
    pool: ProcessPoolExecutor, bodies: Sequence[bytes], manifest: Manifest, seconds: float
) -> float:
    """Images/s with one process on every core."""

    def rate(span: float) -> float:
        cores = range(usable_cores())
        jobs = [pool.submit(_decode_for, bodies, manifest, span) for _ in cores]
        return sum(job.result() for job in jobs)

    rate(0.5)  # starts the processes
    return rate(seconds)


def _decode_for(bodies: Sequence[bytes], manifest: Manifest, seconds: float) -> float:
    uploads = cycle(bodies)
    return calls_per_second(lambda: first_call(manifest, next(uploads)), seconds)


def calls_per_second(call: Callable[[], object], seconds: float) -> float:
    call()
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        call()
        calls += 1
    return calls / elapsed
