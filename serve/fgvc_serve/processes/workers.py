"""Several workers that parse requests and decode images, around one process that runs the models.

`Supervisor` runs in the model process and `Worker` in each of the others.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, NamedTuple

from fgvc._support.parallel import in_own_thread
from fgvc.cascade import Route
from fgvc.errors import FgvcError
from fgvc_serve.errors import RequestError
from fgvc_serve.inference.model import ModelCard
from fgvc_serve.inference.repository import LoadedModel, ModelRepository
from fgvc_serve.inference.service import Service
from fgvc_serve.logs import start_logging
from fgvc_serve.metrics import sum_metrics
from fgvc_serve.processes.listening import create_server, run_loop
from fgvc_serve.processes.metrics import MetricsCollector, answer_polls
from fgvc_serve.processes.shared_memory import (
    Endpoint,
    GraphClient,
    GraphServer,
    anonymous_file,
    create_endpoints,
)
from fgvc_serve.settings import Settings

logger = logging.getLogger(__name__)

# A forked process would inherit CUDA's and ONNX Runtime's threads in an unusable state.
_PROCESSES = multiprocessing.get_context("spawn")


class Pipes(NamedTuple):
    """One side's ends of the pipes between the supervisor and a worker."""

    models: Connection  # The supervisor sends models to serve.
    polls: Connection  # The supervisor asks for this worker's metrics.
    reloads: Connection  # The worker asks for a reload.
    scrapes: Connection  # The worker asks for all workers' metrics.


class Supervisor:
    """Keeps a worker running on each listening socket until SIGINT or SIGTERM."""

    def __init__(self, repository: ModelRepository, settings: Settings, decoders: int) -> None:
        self._repository, self._settings, self._decoders = repository, settings, decoders
        self._workers: dict[int, tuple[BaseProcess, Connection]] = {}
        self._stopping = False
        self._metrics = MetricsCollector()
        # As a `Connection`, the file can be an argument of a new process.
        with anonymous_file() as file:
            self._lock_file = Connection(os.dup(file.fileno()))

    async def serve(self, listeners: Sequence[socket.socket], ready: Callable[[], None]) -> None:
        self._listeners, indices = listeners, range(len(listeners))
        for stop_signal in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(stop_signal, self._stop)
        try:
            async with self._repository.switch_lock:
                await asyncio.gather(*map(self._start, indices))
            ready()
            await asyncio.gather(*map(self._restart_on_exit, indices))
        finally:
            self._stop()

    def _stop(self) -> None:
        """Workers finish what they accepted, so the models keep running until they are gone."""
        self._stopping = True
        for listener in self._listeners:
            listener.close()
        for process, _ in self._workers.values():
            process.terminate()

    async def _restart_on_exit(self, index: int) -> None:
        while True:
            process, pipe = self._workers[index]
            await in_own_thread(wait, [process.sentinel])
            process.join()
            async with self._repository.switch_lock:
                pipe.close()
                if self._stopping:
                    return
                logger.warning("A worker ended with code %s. Starting another.", process.exitcode)
                await self._start(index)

    async def _start(self, index: int) -> None:
        pairs = [_PROCESSES.Pipe() for _ in Pipes._fields]
        ours, theirs = (Pipes(*ends) for ends in zip(*pairs, strict=True))
        arguments = self._listeners[index], theirs, self._settings, self._decoders, self._lock_file
        process = _PROCESSES.Process(target=_run_worker, args=arguments)
        process.start()
        for end in theirs:  # With our copies open, the worker's ends would never close.
            end.close()
        self._workers[index] = process, ours.models
        in_own_thread(self._answer_reloads, ours.reloads, asyncio.get_running_loop())
        in_own_thread(self._metrics.serve_worker, ours.polls, ours.scrapes)
        models = list(self._repository.models.values())
        if not await self._send_models(index, models) and not self._stopping:
            process.join()
            # One that was killed is replaced. One that failed by itself would fail again.
            if process.exitcode and process.exitcode > 0:
                raise FgvcError("A worker failed to start. Its error is above.")

    def _answer_reloads(self, pipe: Connection, loop: asyncio.AbstractEventLoop) -> None:
        async def switch(model: LoadedModel) -> None:
            await asyncio.gather(*(self._send_models(index, [model]) for index in self._workers))

        with pipe, suppress(OSError, EOFError):
            while True:
                reloading = self._repository.reload(pipe.recv(), switch)
                failure = asyncio.run_coroutine_threadsafe(reloading, loop).exception()
                if failure and not isinstance(failure, RequestError):
                    logger.error("Reloading failed.", exc_info=failure)
                    failure = RequestError(409, "reload_failed", "The server's log has the cause.")
                pipe.send(failure)

    async def _send_models(self, index: int, models: Sequence[LoadedModel]) -> bool:
        """Whether the worker now serves these, and has finished with those that they replace."""
        message, descriptors = [], list[int]()
        for model in models:
            endpoints = {}
            for graph, batcher in model.batchers.items():
                ours, endpoints[graph] = create_endpoints(batcher.runtime)
                descriptors += endpoints[graph].descriptors
                await GraphServer(ours, batcher).connect()
            message.append((model.card, model.route, model.seconds_per_image, endpoints))
        try:
            await in_own_thread(_send_and_wait, self._workers[index][1], message, descriptors)
        except (OSError, EOFError):
            return False
        return True


def _send_and_wait(pipe: Connection, message: object, descriptors: Sequence[int]) -> None:
    """Hands over the file descriptors after the message, and waits for the worker's reply."""
    try:
        pipe.send(message)
        for descriptor in descriptors:
            send_handle(pipe, descriptor, 0)  # Only Windows needs the process's id.
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    pipe.recv()


def _receive(pipe: Connection) -> list[tuple[ModelCard, Route, float, dict[str, Endpoint]]]:
    """The arguments of `Service.set_model` for each model, with endpoints in place of graphs."""
    message: list[Any] = pipe.recv()
    for *_, endpoints in message:
        for graph, endpoint in endpoints.items():
            endpoints[graph] = endpoint._replace(descriptors=(recv_handle(pipe), recv_handle(pipe)))
    return message


class Worker(Service):
    """Serves HTTP with models that run in the supervisor's process."""

    def __init__(self, pipes: Pipes, settings: Settings, decoders: int, lock_file: int) -> None:
        super().__init__(settings.limits, decoders, partial(_locked, lock_file))
        self._pipes = pipes
        self._pipe_locks = {pipe: asyncio.Lock() for pipe in (pipes.reloads, pipes.scrapes)}
        self._clients: dict[str, list[GraphClient]] = {}  # by model
        self._server = create_server(self, settings.access)

    async def serve(self, listener: socket.socket) -> None:
        in_own_thread(answer_polls, self._pipes.polls)
        await self._receive_models()
        self._receiving = asyncio.create_task(self._keep_receiving_models())
        await self._server.serve([listener])

    async def reload(self, name: str) -> None:
        if failure := await self._ask(self._pipes.reloads, name):
            raise failure

    async def metrics(self) -> bytes:
        return await asyncio.to_thread(sum_metrics, await self._ask(self._pipes.scrapes, None))

    async def _ask(self, pipe: Connection, question: object) -> Any:
        async with self._pipe_locks[pipe]:
            pipe.send(question)
            return await in_own_thread(pipe.recv)

    async def _keep_receiving_models(self) -> None:
        try:
            while True:
                await self._receive_models()
        except (EOFError, OSError):
            # However the model process ends, its workers must not outlive it.
            self._server.should_exit = True

    async def _receive_models(self) -> None:
        for card, route, seconds, endpoints in await in_own_thread(_receive, self._pipes.models):
            clients = {graph: GraphClient(endpoint) for graph, endpoint in endpoints.items()}
            for client in clients.values():
                await client.connect()
            if old := self.set_model(card, route, seconds, clients):
                await old.until_idle()
                for client in self._clients[card.name]:
                    client.close()
            self._clients[card.name] = list(clients.values())
        self._pipes.models.send(None)


def _run_worker(
    listener: socket.socket, pipes: Pipes, settings: Settings, decoders: int, lock_file: Connection
) -> None:
    start_logging(settings.logging)
    try:
        run_loop(Worker(pipes, settings, decoders, lock_file.fileno()).serve(listener))
    finally:
        logging.shutdown()  # A child of multiprocessing runs no exit handlers.


@contextmanager
def _locked(descriptor: int) -> Iterator[None]:
    """A lock among the workers, which the system releases if its holder dies.

    The workers share one open file, so `flock`, which filelock uses, would let them all in at once.
    """
    os.lockf(descriptor, os.F_LOCK, 0)
    try:
        yield
    finally:
        os.lockf(descriptor, os.F_ULOCK, 0)
