"""HTTP clients: one that collects answers, and one that generates load."""

import asyncio
import multiprocessing
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import aiohttp

from fgvc.answers import Answer
from fgvc.errors import FgvcError
from fgvc_serve.listening import run_loop

_WARM_UP_SECONDS = 1.0


class Traffic(NamedTuple):
    per_second: float
    latencies: list[float]
    failures: int


def classify_files(url: str, paths: Sequence[Path]) -> list[Answer]:
    """Post each file as a form, the way `curl -F` does, a few at a time."""

    async def post_all() -> list[Answer]:
        turn = asyncio.Semaphore(8)

        async def post(path: Path) -> Answer:
            async with turn:
                form = aiohttp.FormData()
                form.add_field("file", path.read_bytes(), filename="photo")
                async with session.post(f"{url}/classify", data=form) as response:
                    if not response.ok:
                        raise FgvcError(f"The server refused {path}: {await response.text()}")
                    return Answer.model_validate_json(await response.read())

        async with aiohttp.ClientSession() as session:
            return await asyncio.gather(*map(post, paths))

    return asyncio.run(post_all())


def process_pool(processes: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))


def generate_load(
    pool: ProcessPoolExecutor,
    processes: int,
    url: str,
    bodies: Sequence[bytes],
    connections: int,
    seconds: float,
) -> Traffic:
    """Each connection sends its next request as soon as it has its last answer."""
    shares = [len(range(start, connections, processes)) for start in range(processes)]
    begin = time.time() + _WARM_UP_SECONDS
    jobs = [
        pool.submit(_drive, url, bodies, share, begin, begin + seconds) for share in shares if share
    ]
    results = [job.result() for job in jobs]
    answered = sorted(answer for answers, _ in results for answer in answers)
    failures = sum(failures for _, failures in results)
    # Answers come in batches, so a window cut at fixed times would gain or lose part of one.
    # From one pause between answers to another, it holds whole batches only.
    ends = [end for end, _ in answered]
    pauses = [i for i in range(1, len(ends)) if ends[i] - ends[i - 1] >= seconds / len(ends) / 2]
    if len(pauses) < 2:
        raise FgvcError(
            f"Only {len(ends)} requests were answered, and {failures} failed. Use more --seconds."
        )
    first, last = pauses[0], pauses[-1]
    rate = (last - first) / (ends[last - 1] - ends[first - 1])
    return Traffic(rate, [latency for _, latency in answered], failures)


def _drive(
    url: str, bodies: Sequence[bytes], connections: int, begin: float, end: float
) -> tuple[list[tuple[float, float]], int]:
    """When each answer within the window came and how long it took, and the number of failures."""
    answers, failures, uploads = [], 0, cycle(bodies)

    async def connection(session: aiohttp.ClientSession) -> None:
        nonlocal failures
        while (sent := time.time()) < end:
            async with session.post(f"{url}/classify", data=next(uploads)) as response:
                await response.read()
            if not response.ok:
                failures += 1
            elif begin <= (now := time.time()) <= end:
                answers.append((now, now - sent))

    async def drive() -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(connection(session) for _ in range(connections)))

    run_loop(drive())
    return answers, failures
