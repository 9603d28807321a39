"""A process that parses and decodes for models in another."""

import asyncio
import logging
import socket
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from fgvc._support.parallel import in_own_thread
from fgvc_serve.inference.decoding import locked
from fgvc_serve.inference.service import Service
from fgvc_serve.logs import start_logging
from fgvc_serve.metrics import summed
from fgvc_serve.processes.listening import create_server, run_loop
from fgvc_serve.processes.messages import receive_offers
from fgvc_serve.processes.metrics import keep_reporting
from fgvc_serve.processes.shared_memory import WorkerEnd
from fgvc_serve.settings import Settings


class Pipes(NamedTuple):
    """One side's ends of those between the model's process and a worker."""

    orders: Connection  # The worker is given models,
    polls: Connection  # and asked for its metrics.
    reloads: Connection  # It asks for a reload,
    scrapes: Connection  # and for everyone's metrics.


class _WorkerService(Service):
    def __init__(self, pipes: Pipes, settings: Settings, decoders: int, lane: Connection) -> None:
        super().__init__(settings.limits, decoders, self._reload, partial(locked, lane.fileno()))
        self._pipes = pipes
        self._turns = {pipe: asyncio.Lock() for pipe in (pipes.reloads, pipes.scrapes)}

    async def gather_metrics(self) -> bytes:
        return await asyncio.to_thread(summed, await self._ask(self._pipes.scrapes, None))

    async def _reload(self, name: str) -> None:
        if failure := await self._ask(self._pipes.reloads, name):
            raise failure

    async def _ask(self, pipe: Connection, question: object) -> Any:
        async with self._turns[pipe]:
            pipe.send(question)
            return await in_own_thread(pipe.recv)


class _Worker:
    def __init__(self, pipes: Pipes, settings: Settings, decoders: int, lane: Connection) -> None:
        self._orders, self._polls = pipes.orders, pipes.polls
        self._ends: dict[str, list[WorkerEnd]] = {}
        self._service = _WorkerService(pipes, settings, decoders, lane)
        self._server = create_server(self._service, settings.access)

    async def serve(self, listener: socket.socket) -> None:
        in_own_thread(keep_reporting, self._polls)
        await self._take_offers()
        self._obeying = asyncio.create_task(self._obey())
        await self._server.serve([listener])

    async def _obey(self) -> None:
        try:
            while True:
                await self._take_offers()
        except (EOFError, OSError):
            # However the model's process ends, its workers must not outlive it.
            self._server.should_exit = True

    async def _take_offers(self) -> None:
        for description, exchanges in await in_own_thread(receive_offers, self._orders):
            ends = {graph: WorkerEnd(exchange) for graph, exchange in exchanges.items()}
            for end in ends.values():
                await end.connect()
            name = description.card.name
            if old := self._service.install(description, ends):
                await old.until_idle()
                for end in self._ends[name]:
                    end.close()
            self._ends[name] = list(ends.values())
        self._orders.send(None)


def work(
    listener: socket.socket, pipes: Pipes, settings: Settings, decoders: int, lane: Connection
) -> None:
    start_logging(settings.logging)
    try:
        run_loop(_Worker(pipes, settings, decoders, lane).serve(listener))
    finally:
        logging.shutdown()  # A child of multiprocessing runs no exit handlers.
