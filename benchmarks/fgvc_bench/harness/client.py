"""HTTP clients: one that collects answers, and one that generates load."""

import asyncio
import multiprocessing
import random
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from itertools import cycle
from math import ceil
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from fgvc._support.machine import usable_cores
from fgvc._support.parallel import map_ahead
from fgvc.answers import Answer
from fgvc.errors import FgvcError
from fgvc_serve.processes.listening import run_loop

_WARM_UP_SECONDS = 1.0
_AT_ONCE = 8
_CORES_PER_CLIENT = 6
_MOST_CONNECTIONS = 900
_REQUEST = (
    b"POST /classify HTTP/1.1\r\nHost: %s\r\nContent-Type: application/octet-stream\r\n"
    b"Content-Length: %d\r\n\r\n%s"
)


class Traffic(NamedTuple):
    per_second: float
    latencies: list[float]
    failures: int


class Reply(NamedTuple):
    status: int
    time: float
    seconds: float  # since its request was due


def fetch(url: str, route: str, body: bytes | None = None) -> tuple[int, bytes]:
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=120)) as connection:
        connection.request("GET" if body is None else "POST", route, body)
        response = connection.getresponse()
        return response.status, response.read()


def status_of(url: str, route: str, body: bytes | None = None) -> int:
    return fetch(url, route, body)[0]


def classify_all(url: str, photos: Iterable[bytes | Path]) -> list[Answer]:
    """Post each photo as a raw body, a few at a time."""

    def post(photo: bytes | Path) -> Answer:
        name, body = (photo, photo.read_bytes()) if isinstance(photo, Path) else ("a photo", photo)
        try:
            status, answer = fetch(url, "/classify", body)
        except ConnectionError as error:
            raise FgvcError(
                f"The server closed the connection. {name} may be too large."
            ) from error
        if status != 200:
            raise FgvcError(f"The server refused {name}: {answer.decode()}")
        return Answer.model_validate_json(answer)

    return list(map_ahead(post, photos, _AT_ONCE, _AT_ONCE))


def client_processes() -> int:
    return ceil(usable_cores() / _CORES_PER_CLIENT)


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
    failures = sum(failures for _, failures in results)
    if not all(answers for answers, _ in results):
        raise FgvcError(f"No request was answered, and {failures} failed.")
    # Only while every process was counting.
    opens, closes = (pick(a[end][0] for a, _ in results) for pick, end in ((max, 0), (min, -1)))
    answered = sorted(a for answers, _ in results for a in answers if opens <= a[0] <= closes)
    # Answers come in batches, so a window cut at fixed times would gain or lose part of one.
    # From one pause between answers to another, it holds whole batches only.
    ends = [end for end, _ in answered]
    pauses = [
        i for i in range(1, len(ends)) if ends[i] - ends[i - 1] >= (closes - opens) / len(ends) / 2
    ]
    if len(pauses) < 2:
        raise FgvcError(
            f"Only {len(ends)} requests were answered, and {failures} failed. Increase --seconds."
        )
    first, last = pauses[0], pauses[-1]
    rate = (last - first) / (ends[last - 1] - ends[first - 1])
    return Traffic(rate, [latency for _, latency in answered], failures)


def generate_arrivals(
    pool: ProcessPoolExecutor,
    processes: int,
    url: str,
    bodies: Sequence[bytes],
    rate: float,
    seconds: float,
) -> Traffic:
    """Requests come at random times, `rate` a second, whether or not earlier ones are answered.

    Latency counts from when a request was due, so a stall cannot hide by delaying the next ones.
    """
    begin = time.time() + _WARM_UP_SECONDS
    count = ceil(rate * seconds / processes)
    jobs = [pool.submit(arrive, url, bodies, count, begin, seconds) for _ in range(processes)]
    replies = [reply for job in jobs for reply in job.result()]
    latencies = [reply.seconds for reply in replies if reply.status == 200]
    return Traffic(len(latencies) / seconds, latencies, len(replies) - len(latencies))


def arrive(
    url: str, bodies: Sequence[bytes], count: int, begin: float, seconds: float
) -> list[Reply]:
    """One process's share of `generate_arrivals`."""
    address, replies = urlsplit(url), []
    idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
    room = asyncio.Semaphore(_MOST_CONNECTIONS)

    async def ask(request: bytes, due: float) -> None:
        async with room:
            link = (
                idle.pop()
                if idle
                else await asyncio.open_connection(address.hostname, address.port)
            )
            link[1].write(request)
            status = await _status(link[0])
            replies.append(Reply(status, now := time.time(), now - due))
            idle.append(link)

    async def drive() -> None:
        times = sorted(begin + seconds * random.random() for _ in range(count))
        async with asyncio.TaskGroup() as asking:
            for due, request in zip(times, _requests(url, bodies), strict=False):
                await asyncio.sleep(max(0, due - time.time()))
                asking.create_task(ask(request, min(due, time.time())))  # A timer may fire early.
        for _, writer in idle:
            writer.close()

    run_loop(drive())
    return replies


def _requests(url: str, bodies: Sequence[bytes]) -> Iterator[bytes]:
    # Written out once. A full client would take a fifth of the cores that it shares with a server.
    return cycle([_REQUEST % (urlsplit(url).netloc.encode(), len(body), body) for body in bodies])


def _drive(
    url: str, bodies: Sequence[bytes], connections: int, begin: float, end: float
) -> tuple[list[tuple[float, float]], int]:
    """When each counted answer came and how long it took, and the number of failures.

    For a slow server the window opens later and stays open longer: a connection's first answer is
    never counted, and there are several for each connection.
    """
    answers: list[tuple[float, float]] = []
    failures, cold, address = 0, connections, urlsplit(url)
    requests = _requests(url, bodies)

    def is_open() -> bool:
        return time.time() < end or len(answers) + failures < max(3 * connections, 8)

    async def connection() -> None:
        nonlocal failures, cold
        first = True
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        with closing(writer):
            while is_open():
                sent = time.time()
                writer.write(next(requests))
                if await _status(reader) != 200:
                    failures += 1
                elif not cold and begin <= (now := time.time()) and is_open():
                    answers.append((now, now - sent))
                cold, first = cold - first, False

    async def drive() -> None:
        await asyncio.gather(*(connection() for _ in range(connections)))

    run_loop(drive())
    return answers, failures


async def _status(reader: asyncio.StreamReader) -> int:
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(re.findall(rb"(?i)content-length: *(\d+)", head)[0]))
    return int(head[9:12])
