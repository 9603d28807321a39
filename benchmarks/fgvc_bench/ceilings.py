"""What a server cannot exceed: the model with no HTTP, and decoding with no model."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import cycle

import onnxruntime

import fgvc
from fgvc.bundle import Bundle
from fgvc.framing import Preprocessing
from fgvc.images import decode
from fgvc.machine import usable_cores
from fgvc.probes import probe_images


@contextmanager
def bare_model(bundle: Bundle, runtime: str, variant: str) -> Iterator[Callable[[float], float]]:
    """Gives a function that runs the model for some seconds, and returns its images/s."""
    size = bundle.manifest.preprocessing.size
    with fgvc.load(bundle.folder, runtime=runtime, variant=variant) as classifier:
        loaded = classifier.runtime
        images = probe_images(max(loaded.max_batch, 4), size, size)
        if runtime != "cpu":
            with ThreadPoolExecutor(loaded.concurrency) as threads:
                rate = partial(_calls_per_second, partial(loaded.run, images))
                yield (
                    lambda seconds: (
                        len(images) * sum(threads.map(rate, [seconds] * loaded.concurrency))
                    )
                )
            return
        # ONNX Runtime with none of our code or settings, at two batch sizes.
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = usable_cores()
        path = loaded.file.path
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        calls = [(len(x), partial(session.run, None, {"image": x})) for x in (images[:1], images)]
        if variant == "int8":  # Our session for each core beats one for all.
            calls.append((len(images), partial(loaded.run, images)))
        yield lambda seconds: max(
            count * _calls_per_second(call, seconds / len(calls)) for count, call in calls
        )


def decoding_rate(
    pool: ProcessPoolExecutor, bodies: Sequence[bytes], preprocessing: Preprocessing, seconds: float
) -> float:
    """Images/s with one process on every core."""

    def rate(span: float) -> float:
        cores = range(usable_cores())
        jobs = [pool.submit(_decode_for, bodies, preprocessing, span) for _ in cores]
        return sum(job.result() for job in jobs)

    rate(0.5)  # starts the processes
    return rate(seconds)


def _decode_for(bodies: Sequence[bytes], preprocessing: Preprocessing, seconds: float) -> float:
    uploads = cycle(bodies)
    return _calls_per_second(lambda: decode(next(uploads), preprocessing.frame), seconds)


def _calls_per_second(call: Callable[[], object], seconds: float) -> float:
    call()
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        call()
        calls += 1
    return calls / elapsed
