"""How a worker calls a graph in the model process.

Pixels and outputs lie in slots of shared memory, and a socket carries only slot numbers. So the
one process that feeds the device neither parses nor unpickles anything.
"""

import asyncio
import mmap
import os
import socket
import struct
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from fgvc.errors import FgvcError
from fgvc.images.colour import Pixels
from fgvc.runtimes.base import Runtime
from fgvc_serve.inference.batching import MODEL_FAILED, Batcher, Inference

# A slot's number, and in a reply the batch's size and seconds. From a worker, ~number cancels the
# job. In a reply, it means that the job has no result.
_MESSAGE = struct.Struct("iif")
_MIN_SLOTS = 16


class Endpoint(NamedTuple):
    """One end of a channel. Its server or client takes over the file descriptors."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    slot: np.dtype[Any]
    descriptors: tuple[int, int]  # of the memory and the socket


def anonymous_file() -> IO[bytes]:
    """A file with no name, which the system frees however the processes end."""
    is_linux = sys.platform == "linux"
    return os.fdopen(os.memfd_create("fgvc"), "wb") if is_linux else tempfile.TemporaryFile()


def create_endpoints(runtime: Runtime) -> tuple[Endpoint, Endpoint]:
    """The ends for a `GraphServer` and a `GraphClient`."""
    graph = runtime.file.graph
    slot = np.dtype(
        [(name, np.uint8, runtime.file.image_shape) for name in graph.inputs]
        + [(name, np.float32, shape) for name, shape in graph.outputs.items()],
        align=True,
    )
    with anonymous_file() as file:
        file.truncate(slot.itemsize * max(runtime.max_batch, _MIN_SLOTS))
        ours, theirs = (
            Endpoint(graph.inputs, (*graph.outputs,), slot, (os.dup(file.fileno()), end.detach()))
            for end in socket.socketpair()
        )
    return ours, theirs


class _Channel(asyncio.Protocol):
    """Sends and receives slot numbers. All that one turn of the loop sends goes in one write."""

    def __init__(self, endpoint: Endpoint) -> None:
        memory, end = endpoint.descriptors
        slots = np.frombuffer(mmap.mmap(memory, 0), endpoint.slot)
        os.close(memory)
        self._socket = socket.socket(fileno=end)
        self._inputs = [slots[name] for name in endpoint.inputs]
        self._outputs = {name: slots[name] for name in endpoint.outputs}
        self._pending: dict[int, asyncio.Future[Inference]] = {}
        self._unread, self._unsent = b"", bytearray()
        self._loop = asyncio.get_running_loop()

    async def connect(self) -> None:
        self._transport, _ = await self._loop.create_connection(lambda: self, sock=self._socket)

    def close(self) -> None:
        self._transport.close()

    def data_received(self, data: bytes) -> None:
        data = self._unread + data
        whole = len(data) - len(data) % _MESSAGE.size
        self._unread = data[whole:]
        for message in _MESSAGE.iter_unpack(data[:whole]):
            self._received(*message)

    def connection_lost(self, exc: Exception | None) -> None:
        for slot in list(self._pending):
            self._received(~slot, 0, 0)
        self._inputs, self._outputs = [], {}  # That frees the memory without the collector.

    def _received(self, number: int, batch_size: int, seconds: float) -> None:
        raise NotImplementedError

    def _send(self, number: int, batch_size: int = 0, seconds: float = 0) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent += _MESSAGE.pack(number, batch_size, seconds)

    def _flush(self) -> None:
        if not self._transport.is_closing():
            self._transport.write(bytes(self._unsent))
        self._unsent.clear()


class GraphServer(_Channel):
    """In the model process, passes jobs to a `Batcher`, and replies exactly once to each."""

    def __init__(self, endpoint: Endpoint, batcher: Batcher) -> None:
        super().__init__(endpoint)
        self._batcher = batcher

    def _received(self, number: int, batch_size: int, seconds: float) -> None:
        if number >= 0:
            self._pending[number] = self._batcher([column[number] for column in self._inputs])
            self._pending[number].add_done_callback(partial(self._reply, number))
        elif ~number in self._pending:
            # If it is running, its slot may be filled again meanwhile. That spoils only its own
            # row, which nobody reads.
            self._pending[~number].cancel()

    def _reply(self, slot: int, result: asyncio.Future[Inference]) -> None:
        del self._pending[slot]
        if result.cancelled() or result.exception() or self._transport.is_closing():
            self._send(~slot)
            return
        row, batch_size, seconds = result.result()
        for name, values in row.items():
            self._outputs[name][slot] = values
        self._send(slot, batch_size, seconds)


class GraphClient(_Channel):
    """In a worker, it is called like a `Batcher`."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        # Last in, first out: the slot that was just used is still in the processor's cache.
        self._free = list(range(len(self._inputs[0])))
        self._free_count = asyncio.Semaphore(len(self._free))  # It keeps the jobs in their order.

    async def __call__(self, images: Sequence[Pixels]) -> Inference:
        await self._free_count.acquire()
        if self._transport.is_closing():
            self._free_count.release()
            raise FgvcError(MODEL_FAILED)
        slot = self._free.pop()
        for column, pixels in zip(self._inputs, images, strict=True):
            column[slot] = pixels
        self._pending[slot] = self._loop.create_future()
        result = self._pending[slot]
        self._send(slot)
        try:
            return await result
        except asyncio.CancelledError:
            if self._pending.get(slot) is result:
                self._send(~slot)
            raise

    def _received(self, number: int, batch_size: int, seconds: float) -> None:
        # The reply frees the slot, not the request: the model may be writing to it until now.
        slot = max(number, ~number)
        result = self._pending.pop(slot)
        if result.cancelled():
            pass
        elif number < 0:
            result.set_exception(FgvcError(MODEL_FAILED))
        else:
            row = {name: column[slot].copy() for name, column in self._outputs.items()}
            result.set_result(Inference(row, batch_size, seconds))
        self._free.append(slot)
        self._free_count.release()
