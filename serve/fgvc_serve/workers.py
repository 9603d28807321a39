"""Several processes that parse and decode, around one that holds the models."""

import asyncio
import logging
import multiprocessing
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.process import BaseProcess
from multiprocessing.synchronize import Event
from typing import NamedTuple

from fgvc.classifier import Classifier
from fgvc.errors import FgvcError
from fgvc.manifest import Manifest
from fgvc_serve.batching import Batcher
from fgvc_serve.exchange import Exchange, ModelEnd, WorkerEnd, create_exchange
from fgvc_serve.listening import create_server, run_loop
from fgvc_serve.models import ModelCard, ServedModel
from fgvc_serve.service import Service
from fgvc_serve.settings import Limits

logger = logging.getLogger(__name__)

# A forked process would inherit CUDA's and ONNX Runtime's threads in an unusable state.
_PROCESSES = multiprocessing.get_context("spawn")


class _RemoteModel(NamedTuple):
    card: ModelCard
    manifest: Manifest
    exchanges: dict[str, Exchange]


class Supervisor:
    """Runs in the model's process. It keeps a worker on each listener until it is told to stop."""

    def __init__(
        self, classifiers: Mapping[str, Classifier], limits: Limits, decoders: int
    ) -> None:
        self._classifiers, self._limits, self._decoders = classifiers, limits, decoders
        self._batchers = {
            runtime: Batcher(runtime)
            for classifier in classifiers.values()
            for runtime in classifier.runtimes.values()
        }
        self._workers: dict[int, BaseProcess] = {}
        self._stopping = False

    async def serve(self, listeners: Sequence[socket.socket], ready: Callable[[], None]) -> None:
        self._listeners = listeners
        for stop_signal in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(stop_signal, self._stop)
        places = range(len(listeners))
        try:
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
        for worker in self._workers.values():
            worker.terminate()

    async def _keep_alive(self, place: int) -> None:
        while True:
            worker = self._workers[place]
            await _exit_of(worker)
            if self._stopping:
                return
            logger.warning("A worker ended with code %s. Starting another.", worker.exitcode)
            await self._start(place)

    async def _start(self, place: int) -> None:
        models, ends = [], []
        for name, classifier in self._classifiers.items():
            exchanges = {}
            for graph, runtime in classifier.runtimes.items():
                ours, exchanges[graph] = create_exchange(runtime)
                ends.append(ModelEnd(ours, self._batchers[runtime]))
            models.append(
                _RemoteModel(ModelCard.of(name, classifier), classifier.manifest, exchanges)
            )
        started = _PROCESSES.Event()
        arguments = (self._listeners[place], models, self._limits, self._decoders, started)
        worker = self._workers[place] = _PROCESSES.Process(target=_work, args=arguments)
        worker.start()
        for model in models:
            for exchange in model.exchanges.values():
                exchange.socket.close()  # With our copy open, the worker's end would never close.
        for end in ends:
            await end.connect()
        while not started.is_set() and not self._stopping:
            if not worker.is_alive():
                raise FgvcError("A worker failed to start. Its error is above.")
            await asyncio.sleep(0.02)


async def _exit_of(worker: BaseProcess) -> None:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(worker.sentinel, ended.set)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(worker.sentinel)
    worker.join()


def _work(
    listener: socket.socket,
    models: list[_RemoteModel],
    limits: Limits,
    decoders: int,
    started: Event,
) -> None:
    async def serve() -> None:
        served, ends = [], list[WorkerEnd]()
        for card, manifest, exchanges in models:
            graphs = {graph: WorkerEnd(exchange) for graph, exchange in exchanges.items()}
            served.append(ServedModel(card, manifest, graphs))
            ends += graphs.values()
        server = create_server(Service(served, limits, decoders))
        for end in ends:
            await end.connect()
            # However the model's process ends, its workers must not outlive it.
            end.closed.add_done_callback(lambda _: setattr(server, "should_exit", True))
        started.set()
        await server.serve([listener])

    # Ctrl-C reaches the whole process group, and uvicorn raises it again once it has finished.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    run_loop(serve())
