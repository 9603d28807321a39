"""The torch runtime on a GPU: one CUDA graph for each batch size."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from fgvc.errors import RuntimeUnavailableError
from fgvc.runtimes.gpu.replay import DeviceBuffer, GpuRuntime, Launch
from fgvc.runtimes.torch.network import Network, compiled

logger = logging.getLogger(__name__)


class TorchGpuRuntime(GpuRuntime):
    name = "torch"

    def _tuning(self) -> str | None:
        return "compiled kernels" if self.options.compile else None

    def _load(self) -> None:
        self._device = torch.device("cuda", self.gpu.number)
        self._resources.callback(torch.cuda.empty_cache)
        self._resources.callback(gc.collect)  # The modules' weights lie in reference cycles.
        if self.tuned:  # A compiled full batch is faster than a nearly full one that is not.
            full = self.max_batch
            self.batch_sizes = (*(n for n in self.batch_sizes if n <= 0.8 * full), full)
        network = Network(self.file.path, self._device)
        self._modules: dict[int, Callable[..., dict[str, torch.Tensor]]] = {
            size: network.module_for(size) for size in self.batch_sizes
        }
        self._resources.callback(self._modules.clear)
        # The graphs share one stream, so they never run at once and can share scratch memory.
        self._pool = torch.cuda.graph_pool_handle()
        # Torch keeps workspaces per stream for ever, so it must not see ours, which closing frees.
        self._capturing = torch.cuda.Stream(self._device)
        self._replaying = torch.cuda.ExternalStream(self.stream, self._device)
        torch.cuda.synchronize(self._device)
        if self.tuned:
            logger.info("Compiling for %s. The first time, this can take minutes.", self.gpu.name)
            # Each size is compiled apart, so only these are: a lone caller's, and a busy server's.
            for size in {1, self.max_batch}:
                self._modules[size] = compiled(self._modules[size])
        for size in reversed(self.batch_sizes):
            with self._preparing(size):
                # Kernels are built and chosen now, as a capture forbids that.
                self._compute(size, self._views(size))
        torch.cuda.synchronize(self._device)

    def _capture(self, size: int) -> Launch:
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, self._pool, self._capturing, "thread_local")
        views = self._views(size)
        with self._preparing(size), capture:
            self._compute(size, views)

        def launch() -> None:
            with torch.cuda.stream(self._replaying):
                graph.replay()

        return launch

    def _compute(self, size: int, views: dict[str, torch.Tensor]) -> None:
        results = self._modules[size](*(views[name] for name in self.inputs))
        for name in self.outputs:
            views[name].copy_(results[name])

    @contextmanager
    def _preparing(self, size: int) -> Iterator[None]:
        tuned = torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)
        try:
            with torch.no_grad(), tuned, torch.cuda.stream(self._capturing):
                yield
        except torch.OutOfMemoryError as error:
            raise RuntimeUnavailableError(
                f"A batch of {size} does not fit on {self.gpu}. Lower --max-batch."
            ) from error

    def _views(self, size: int) -> dict[str, torch.Tensor]:
        buffers = self.inputs | self.outputs
        return {name: self._view(buffer, size) for name, buffer in buffers.items()}

    def _view(self, buffer: DeviceBuffer, size: int) -> torch.Tensor:
        interface = {
            "shape": (size, *buffer.row_shape),
            "typestr": buffer.dtype.str,
            "data": (buffer.address, False),
            "version": 2,
        }
        memory = SimpleNamespace(__cuda_array_interface__=interface)
        return torch.as_tensor(memory, device=self._device)
