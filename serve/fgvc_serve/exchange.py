"""How a worker process reaches a graph in the model's process.

Pixels and outputs lie in slots of shared memory, and a socket carries only slot numbers. So the
one process that feeds the device neither parses nor unpickles anything.
"""

import asyncio
import ctypes
import multiprocessing
import socket
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fgvc.answers import Row
from fgvc.colour import Pixels
from fgvc.errors import FgvcError
from fgvc.runtimes import Runtime
from fgvc_serve.batching import MODEL_FAILED, Batcher

# A slot's number. In a reply, its complement means that the model failed.
_MESSAGE = struct.Struct("i")
_FEWEST_SLOTS = 16


@dataclass(frozen=True)
class Exchange:
    """One end. It is passed to a worker as the worker starts."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    slot: np.dtype[Any]
    memory: "ctypes.Array[ctypes.c_byte]"
    socket: socket.socket

    def columns(self, names: tuple[str, ...]) -> dict[str, NDArray[Any]]:
        slots = np.frombuffer(memoryview(self.memory), self.slot)
        return {name: slots[name] for name in names}


def create_exchange(runtime: Runtime) -> tuple[Exchange, Exchange]:
    """The model's end and the worker's."""
    graph = runtime.file.graph
    slot = np.dtype(
        [(name, np.uint8, runtime.file.image_shape) for name in graph.inputs]
        + [(name, np.float32, shape) for name, shape in graph.outputs.items()],
        align=True,
    )
    # This memory has no name on disk, so it goes with the processes however they end.
    memory = multiprocessing.RawArray(
        ctypes.c_byte, slot.itemsize * max(runtime.max_batch, _FEWEST_SLOTS)
    )
    ours, theirs = (
        Exchange(graph.inputs, tuple(graph.outputs), slot, memory, end)
        for end in socket.socketpair()
    )
    return ours, theirs


class _Channel(asyncio.Protocol):
    """Sends and receives slot numbers. All that one turn of the loop sends goes in one write."""

    def __init__(self, exchange: Exchange) -> None:
        self._socket = exchange.socket
        self._inputs = list(exchange.columns(exchange.inputs).values())
        self._outputs = exchange.columns(exchange.outputs)
        self._unread, self._unsent = b"", bytearray()
        self._loop = asyncio.get_running_loop()
        self.closed = self._loop.create_future()

    async def connect(self) -> None:
        self._transport, _ = await self._loop.create_connection(lambda: self, sock=self._socket)

    def data_received(self, data: bytes) -> None:
        data = self._unread + data
        whole = len(data) - len(data) % _MESSAGE.size
        self._unread = data[whole:]
        for (number,) in _MESSAGE.iter_unpack(data[:whole]):
            self._received(number)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)

    def _received(self, number: int) -> None:
        raise NotImplementedError

    def _send(self, number: int) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent += _MESSAGE.pack(number)

    def _flush(self) -> None:
        if not self._transport.is_closing():
            self._transport.write(bytes(self._unsent))
        self._unsent.clear()


class ModelEnd(_Channel):
    def __init__(self, exchange: Exchange, batcher: Batcher) -> None:
        super().__init__(exchange)
        self._batcher = batcher

    def _received(self, number: int) -> None:
        result = self._batcher([column[number] for column in self._inputs])
        result.add_done_callback(partial(self._reply, number))

    def _reply(self, slot: int, result: asyncio.Future[Row]) -> None:
        if result.exception():
            self._send(~slot)
            return
        for name, values in result.result().items():
            self._outputs[name][slot] = values
        self._send(slot)


class WorkerEnd(_Channel):
    """Called like a `Batcher`."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        # Last in, first out: the slot that was just used is still in the processor's cache.
        self._free: asyncio.LifoQueue[int] = asyncio.LifoQueue()
        for slot in range(len(self._inputs[0])):
            self._free.put_nowait(slot)
        self._pending: dict[int, asyncio.Future[Row]] = {}

    async def __call__(self, images: Sequence[Pixels]) -> Row:
        slot = await self._free.get()
        for column, pixels in zip(self._inputs, images, strict=True):
            column[slot] = pixels
        result: asyncio.Future[Row] = self._loop.create_future()
        self._pending[slot] = result
        if self.closed.done():
            self._received(~slot)
        else:
            self._send(slot)
        return await result

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for slot in list(self._pending):
            self._received(~slot)

    def _received(self, number: int) -> None:
        # The reply frees the slot, not the request: the model may be reading it until now.
        slot = max(number, ~number)
        result = self._pending.pop(slot)
        if result.cancelled():
            pass
        elif number < 0:
            result.set_exception(FgvcError(MODEL_FAILED))
        else:
            result.set_result({name: column[slot].copy() for name, column in self._outputs.items()})
        self._free.put_nowait(slot)
