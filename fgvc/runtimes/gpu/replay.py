"""What the GPU runtimes share: fixed buffers, padded batch sizes and CUDA graphs.

A CUDA graph replays a whole network with one call, but fixes every shape and address. So each
input and output has one device buffer, a graph is captured for each of a few batch sizes, and a
batch runs at the next size up. Rows never mix, so whatever the spare rows hold is harmless.

While one batch runs, the next is uploaded on a stream of its own, to a second buffer on the GPU.
"""

import ctypes
import logging
import threading
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from math import prod
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import runtime as cudart
from numpy.typing import NDArray

from fgvc.bundle import GraphFile
from fgvc.bundle.agreement import Outputs
from fgvc.runtimes.base import Images, Runtime, RuntimeOptions
from fgvc.runtimes.gpu.device import checked, find_gpu
from fgvc.runtimes.gpu.turns import Turns
from fgvc.runtimes.startup import check_against_fp32, padded_sizes

logger = logging.getLogger(__name__)

# Queues one batch on the runtime's stream, without waiting for it.
Launch = Callable[[], object]

_TURNS = Turns()


class DeviceBuffer(NamedTuple):
    """Room on the GPU for `max_batch` rows of one input or output."""

    address: int
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def row_bytes(self) -> int:
        return prod(self.row_shape) * self.dtype.itemsize


class _Staging(NamedTuple):
    """What one caller needs to bring a batch to the GPU and its outputs back."""

    arrays: dict[str, NDArray[Any]]  # pinned, for each input and output
    uploads: dict[str, int]  # addresses on the GPU, for each input
    stream: int
    # Events: that the upload is done, and that the batch is, for two ways of waiting.
    uploaded: Any
    spinning: Any
    sleeping: Any


class GpuRuntime(Runtime):
    """A subclass loads its network in `_load` and says in `_capture` how a batch is launched."""

    max_batch = 32
    # One caller fills its pinned buffers and uploads them while the other's batch runs.
    concurrency = 2

    def __init__(self, file: GraphFile, options: RuntimeOptions) -> None:
        super().__init__(file, options)
        self.options = options
        self.gpu = find_gpu(options.gpu_index)
        self.device = str(self.gpu)
        self._enqueueing = threading.Lock()
        checked(cudart.cudaSetDevice(self.gpu.number))
        if tuning := self._tuning():
            try:
                self._start(tuned=True)
                return
            except Exception as error:  # Each engine fails with types of its own.
                logger.warning("%s failed, and is tried again without %s. %s", self, tuning, error)
                self.lacks = tuning
        self._start(tuned=False)

    def _tuning(self) -> str | None:
        """What `_load` adds while `self.tuned` is set. If that fails, it is called without."""
        return None

    def _start(self, tuned: bool) -> None:
        """Load, capture and check. If that fails, all that it took on the GPU is freed."""
        self.tuned, self.batch_sizes = tuned, padded_sizes(self.max_batch)
        self._idle: SimpleQueue[_Staging] = SimpleQueue()
        with ExitStack() as self._resources:
            self._allocate()
            self._load()
            self._launches: dict[int, Launch] = {}
            self._resources.callback(self._launches.clear)
            # Largest first, so that the smaller graphs reuse its scratch memory.
            for size in reversed(self.batch_sizes):
                with _TURNS.alone():
                    self._launches[size] = self._capture(size)
            check_against_fp32(self, self.batch_sizes)
            self._resources = self._resources.pop_all()

    @abstractmethod
    def _load(self) -> None:
        """Put the network on the GPU. `self._resources` undoes it on closing."""

    @abstractmethod
    def _capture(self, size: int) -> Launch:
        """Capture a graph from the first `size` rows of `self.inputs` to `self.outputs`."""

    def close(self) -> None:
        super().close()
        # Holding every staging area means that no batch is in flight.
        stagings = [self._idle.get() for _ in range(self.concurrency)]
        self._resources.close()
        for staging in stagings:
            self._idle.put(staging)

    @_TURNS.shared()
    def _run(self, inputs: Sequence[Images]) -> Outputs:
        count = len(inputs[0])
        staging = self._idle.get()
        try:
            launch = self._launches[self.batch_sizes[bisect_left(self.batch_sizes, count)]]
            for name, images in zip(self.inputs, inputs, strict=True):
                np.stack(list(images), out=staging.arrays[name][:count])
            # Spinning wakes sooner; under load, decoding has a better use for the core.
            done = staging.spinning if count == 1 else staging.sleeping
            checked(cudart.cudaSetDevice(self.gpu.number))
            sources = {name: staging.arrays[name].ctypes.data for name in self.inputs}
            if count > 1:  # For one image, the detour would cost more than the overlap saves.
                for name, buffer in self.inputs.items():
                    _copy(staging.uploads[name], sources[name], buffer, count, staging.stream)
                checked(cudart.cudaEventRecord(staging.uploaded, staging.stream))
                sources = staging.uploads
            with self._enqueueing:
                if count > 1:
                    checked(cudart.cudaStreamWaitEvent(self.stream, staging.uploaded, 0))
                for name, buffer in self.inputs.items():
                    _copy(buffer.address, sources[name], buffer, count, self.stream)
                launch()
                for name, buffer in self.outputs.items():
                    target = staging.arrays[name].ctypes.data
                    _copy(target, buffer.address, buffer, count, self.stream)
                checked(cudart.cudaEventRecord(done, self.stream))
            checked(cudart.cudaEventSynchronize(done))
            return {name: staging.arrays[name][:count].copy() for name in self.outputs}
        finally:
            self._idle.put(staging)

    def _own(self, result: tuple[Any, ...], release: Callable[[Any], object]) -> Any:
        handle = checked(result)
        self._resources.callback(release, handle)
        return handle

    def _device_memory(self, size: int) -> int:
        address = int(self._own(cudart.cudaMalloc(size), cudart.cudaFree))
        checked(cudart.cudaMemsetAsync(address, 0, size, self.stream))
        return address

    def _allocate(self) -> None:
        self.stream = self._stream()
        graph = self.file.graph
        self.inputs = {name: self._buffer(self.file.image_shape, np.uint8) for name in graph.inputs}
        self.outputs = {
            name: self._buffer(shape, np.float32) for name, shape in graph.outputs.items()
        }
        for _ in range(self.concurrency):
            buffers = self.inputs | self.outputs
            arrays = {name: self._pinned(buffer) for name, buffer in buffers.items()}
            uploads = {
                n: self._buffer(self.file.image_shape, np.uint8).address for n in self.inputs
            }
            events = map(self._event, (0, 0, cudart.cudaEventBlockingSync))
            self._idle.put(_Staging(arrays, uploads, self._stream(), *events))
        checked(cudart.cudaStreamSynchronize(self.stream))

    def _stream(self) -> int:
        # The default stream would wait for all other work on the device.
        stream = cudart.cudaStreamCreateWithFlags(cudart.cudaStreamNonBlocking)
        return int(self._own(stream, cudart.cudaStreamDestroy))

    def _buffer(self, row_shape: tuple[int, ...], kind: type[np.generic]) -> DeviceBuffer:
        dtype = np.dtype(kind)
        address = self._device_memory(self.max_batch * prod(row_shape) * dtype.itemsize)
        return DeviceBuffer(address, row_shape, dtype)

    def _pinned(self, buffer: DeviceBuffer) -> NDArray[Any]:
        size = self.max_batch * buffer.row_bytes
        address = self._own(cudart.cudaMallocHost(size), cudart.cudaFreeHost)
        memory = memoryview((ctypes.c_byte * size).from_address(address))
        return np.frombuffer(memory, buffer.dtype).reshape(self.max_batch, *buffer.row_shape)

    def _event(self, flags: int) -> Any:
        event = cudart.cudaEventCreateWithFlags(flags | cudart.cudaEventDisableTiming)
        return self._own(event, cudart.cudaEventDestroy)


def _copy(target: int, source: int, buffer: DeviceBuffer, count: int, stream: int) -> None:
    inferred = cudart.cudaMemcpyKind.cudaMemcpyDefault
    checked(cudart.cudaMemcpyAsync(target, source, count * buffer.row_bytes, inferred, stream))
