"""A process that parses and decodes for models in another."""

import asyncio
import logging
import shutil
import socket
from multiprocessing.connection import Connection
from pathlib import Path

from filelock import FileLock

from fgvc.parallel import in_own_thread
from fgvc_serve.exchange import WorkerEnd
from fgvc_serve.listening import create_server, run_loop
from fgvc_serve.logs import start_logging
from fgvc_serve.orders import receive_offers
from fgvc_serve.service import Service
from fgvc_serve.settings import Settings


class _Worker:
    def __init__(
        self, orders: Connection, asks: Connection, settings: Settings, decoders: int, folder: Path
    ) -> None:
        self._orders, self._asks, self._folder = orders, asks, folder
        self._asking = asyncio.Lock()
        self._ends: dict[str, list[WorkerEnd]] = {}
        # The system frees a file's lock when its holder dies.
        self._service = Service(settings.limits, decoders, self._reload, FileLock(folder / "lane"))
        self._server = create_server(self._service, settings.access)

    async def serve(self, listener: socket.socket) -> None:
        await self._take_offers()
        obeying = asyncio.create_task(self._obey())
        await self._server.serve([listener])
        if obeying.done():
            shutil.rmtree(self._folder, ignore_errors=True)  # Its owner was killed.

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

    async def _reload(self, name: str) -> None:
        async with self._asking:
            self._asks.send(name)
            if failure := await in_own_thread(self._asks.recv):
                raise failure


def work(
    listener: socket.socket,
    orders: Connection,
    asks: Connection,
    settings: Settings,
    decoders: int,
    folder: Path,
) -> None:
    start_logging(settings.logging)
    try:
        run_loop(_Worker(orders, asks, settings, decoders, folder).serve(listener))
    finally:
        logging.shutdown()  # A child of multiprocessing runs no exit handlers.
