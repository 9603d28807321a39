"""The torch program on a GPU."""

from types import SimpleNamespace
from typing import Any

import torch

from fgvc.errors import RuntimeUnavailableError
from fgvc.runtimes.replay import DeviceBuffer, GpuRuntime, Launch
from fgvc.runtimes.torch import load_program

aten = torch.ops.aten


class TorchGpuRuntime(GpuRuntime):
    name = "torch"

    def _load(self) -> None:
        self._device = torch.device("cuda", self.gpu.number)
        self._resources.callback(torch.cuda.empty_cache)
        self._module = load_program(self.file, self._device)
        self._resources.callback(delattr, self, "_module")
        fuse_convolutions(self._module)
        # The graphs share one stream, so they never run at once and can share scratch memory.
        self._pool = torch.cuda.graph_pool_handle()
        # Torch keeps workspaces per stream for ever, so it must not see ours, which closing frees.
        self._capturing = torch.cuda.Stream(self._device)
        self._replaying = torch.cuda.ExternalStream(self.stream, self._device)
        torch.cuda.synchronize(self._device)

    def _capture(self, size: int) -> Launch:
        inputs = [self._view(buffer, size) for buffer in self.inputs.values()]
        outputs = {name: self._view(buffer, size) for name, buffer in self.outputs.items()}

        def compute() -> None:
            results = self._module(*inputs)
            for name, output in outputs.items():
                output.copy_(results[name])

        graph = torch.cuda.CUDAGraph()
        tuned = torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)
        try:
            with torch.no_grad(), tuned, torch.cuda.stream(self._capturing):
                compute()  # cuDNN picks its kernels, which cannot happen during a capture.
                with torch.cuda.graph(graph, self._pool, self._capturing, "thread_local"):
                    compute()
        except torch.OutOfMemoryError as error:
            raise RuntimeUnavailableError(
                f"A batch of {size} does not fit on {self.gpu}. Lower --max-batch."
            ) from error

        def launch() -> None:
            with torch.cuda.stream(self._replaying):
                graph.replay()

        return launch

    def _view(self, buffer: DeviceBuffer, size: int) -> torch.Tensor:
        interface = {
            "shape": (size, *buffer.row_shape),
            "typestr": buffer.dtype.str,
            "data": (buffer.address, False),
            "version": 2,
        }
        memory = SimpleNamespace(__cuda_array_interface__=interface)
        return torch.as_tensor(memory, device=self._device)


def fuse_convolutions(module: torch.fx.GraphModule) -> None:
    """Give cuDNN each convolution with its bias, shortcut and ReLU as one kernel.

    Run apart, those three steps each read and write the whole map, and in a ResNet they take
    about as long as the convolutions do.
    """
    for relu in list(module.graph.nodes):
        if not _calls(relu, aten.relu.default, aten.relu_.default):
            continue
        chain: list[Any] = [relu.args[0]]
        shortcut = None
        if _calls(chain[0], aten.add.Tensor, aten.add_.Tensor) and not chain[0].kwargs:
            branch, shortcut = chain[0].args
            chain.append(branch)
        convolution = chain[-1]
        if not _calls(convolution, aten.conv2d.default) or any(len(n.users) > 1 for n in chain):
            continue
        defaults: tuple[Any, ...] = (None, None, None, [1, 1], [0, 0], [1, 1], 1)
        source, weight, *rest = convolution.args + defaults[len(convolution.args) :]
        if _kind(convolution)[0] != torch.float16 or rest[-1] != 1 or _channels(weight) % 8:
            continue
        if shortcut is None:
            fused, arguments = aten.cudnn_convolution_relu.default, (source, weight, *rest)
        elif isinstance(shortcut, torch.fx.Node) and _kind(shortcut) == _kind(convolution):
            fused = aten.cudnn_convolution_add_relu.default
            arguments = (source, weight, shortcut, 1.0, *rest)
        else:
            continue
        relu.target, relu.args = fused, arguments
        for node in chain:
            module.graph.erase_node(node)
    module.recompile()


def _calls(node: object, *targets: object) -> bool:
    return isinstance(node, torch.fx.Node) and node.target in targets


def _channels(weight: torch.fx.Node) -> int:
    """The fused kernels are slow unless the input's channels fill a tensor core's row."""
    return int(weight.meta["val"].shape[1])


def _kind(node: torch.fx.Node) -> tuple[torch.dtype, str]:
    """The type and the symbolic shape of a node's value."""
    return node.meta["val"].dtype, str(node.meta["val"].shape)
