"""Several processes that parse and decode, around one that holds the models."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from fgvc._support.parallel import in_own_thread
from fgvc.errors import FgvcError
from fgvc_serve.errors import RequestError
from fgvc_serve.inference.host import Host, Hosted
from fgvc_serve.processes.messages import Offer, send_offers
from fgvc_serve.processes.metrics import Totals
from fgvc_serve.processes.shared_memory import ModelEnd, create_exchange, nameless_file
from fgvc_serve.processes.worker import Pipes, work
from fgvc_serve.settings import Settings

logger = logging.getLogger(__name__)

# A forked process would inherit CUDA's and ONNX Runtime's threads in an unusable state.
_PROCESSES = multiprocessing.get_context("spawn")


class Supervisor:
    """Runs in the model's process. It keeps a worker on each listener until it is told to stop."""

    def __init__(self, host: Host, settings: Settings, decoders: int) -> None:
        self._host, self._settings, self._decoders = host, settings, decoders
        self._workers: dict[int, tuple[BaseProcess, Connection]] = {}
        self._stopping = False
        self._totals = Totals()
        # The file that workers lock. As a `Connection`, it can be an argument of a new process.
        with nameless_file() as file:
            self._lane = Connection(os.dup(file.fileno()))

    async def serve(self, listeners: Sequence[socket.socket], ready: Callable[[], None]) -> None:
        self._listeners, places = listeners, range(len(listeners))
        for stop_signal in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(stop_signal, self._stop)
        try:
            async with self._host.changing:
                await asyncio.gather(*map(self._start, places))
            ready()
            await asyncio.gather(*map(self._keep_alive, places))
        finally:
            self._stop()

    def _stop(self) -> None:
        """Workers finish what they accepted, so the models keep running until they are gone."""
        self._stopping = True
        for listener in self._listeners:
            listener.close()
        for process, _ in self._workers.values():
            process.terminate()

    async def _keep_alive(self, place: int) -> None:
        while True:
            process, orders = self._workers[place]
            await in_own_thread(wait, [process.sentinel])
            process.join()
            async with self._host.changing:
                orders.close()
                if self._stopping:
                    return
                logger.warning("A worker ended with code %s. Starting another.", process.exitcode)
                await self._start(place)

    async def _start(self, place: int) -> None:
        pairs = [_PROCESSES.Pipe() for _ in Pipes._fields]
        ours, theirs = (Pipes(*ends) for ends in zip(*pairs, strict=True))
        arguments = self._listeners[place], theirs, self._settings, self._decoders, self._lane
        process = _PROCESSES.Process(target=work, args=arguments)
        process.start()
        for end in theirs:  # With our copies open, the worker's ends would never close.
            end.close()
        self._workers[place] = process, ours.orders
        in_own_thread(self._reload_on_request, ours.reloads, asyncio.get_running_loop())
        in_own_thread(self._totals.attend, ours.polls, ours.scrapes)
        if not await self._offer(place, list(self._host.models.values())) and not self._stopping:
            process.join()
            # One that was killed is replaced. One that failed by itself would fail again.
            if process.exitcode and process.exitcode > 0:
                raise FgvcError("A worker failed to start. Its error is above.")

    async def _offer(self, place: int, models: Sequence[Hosted]) -> bool:
        """Whether the worker now serves these, and has finished with those that they replace."""
        offers = []
        for hosted in models:
            offers.append(Offer(hosted.description, {}))
            for graph, batcher in hosted.batchers.items():
                ours, offers[-1].exchanges[graph] = create_exchange(batcher.runtime)
                await ModelEnd(ours, batcher).connect()
        try:
            await in_own_thread(send_offers, self._workers[place][1], offers)
        except (OSError, EOFError):
            return False
        return True

    def _reload_on_request(self, asks: Connection, loop: asyncio.AbstractEventLoop) -> None:
        async def switch(hosted: Hosted) -> None:
            await asyncio.gather(*(self._offer(place, [hosted]) for place in self._workers))

        with asks, suppress(OSError, EOFError):
            while True:
                reloading = self._host.reload(asks.recv(), switch)
                failure = asyncio.run_coroutine_threadsafe(reloading, loop).exception()
                if failure and not isinstance(failure, RequestError):
                    logger.error("Reloading failed.", exc_info=failure)
                    failure = RequestError(409, "reload_failed", "The log has the cause.")
                asks.send(failure)
