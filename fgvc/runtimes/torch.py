"""The exported torch program: FP16, channels-last, and on a GPU replayed as CUDA graphs."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch.export.passes import move_to_device_pass

from fgvc.agreement import Outputs
from fgvc.bundle import GraphFile
from fgvc.errors import BundleError, RuntimeUnavailableError
from fgvc.runtimes.base import Images, Runtime, RuntimeOptions


def load_program(file: GraphFile, device: torch.device) -> torch.fx.GraphModule:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            program = torch.export.load(file.path)
    except RuntimeError as error:
        raise BundleError(
            f"torch {torch.__version__} cannot open {file.path}, which may come from a newer "
            f"torch: {error} Export it again here with --torch."
        ) from error
    module = move_to_device_pass(program, device).module()
    return module.to(memory_format=torch.channels_last)


class TorchCpuRuntime(Runtime):
    """Only by asking for the device `cpu`: it lets a machine without a GPU check the program."""

    name = "torch"

    def __init__(self, file: GraphFile, options: RuntimeOptions) -> None:
        super().__init__(file, options)
        self._module = load_program(file, torch.device("cpu"))

    def _run(self, inputs: Sequence[Images]) -> Outputs:
        with torch.inference_mode():
            outputs = self._module(*(torch.from_numpy(np.array(images)) for images in inputs))
        return {name: outputs[name].numpy() for name in self.file.graph.outputs}


def runtime_for(options: RuntimeOptions) -> type[Runtime]:
    if options.device == "cpu":
        return TorchCpuRuntime
    from fgvc.runtimes.gpu import find_gpu
    from fgvc.runtimes.torch_gpu import TorchGpuRuntime

    find_gpu(options.gpu_index)
    if not torch.cuda.is_available():
        raise RuntimeUnavailableError(
            f"torch {torch.__version__} cannot use this machine's GPU. Install a CUDA build of "
            "torch, or use the cuda runtime."
        )
    return TorchGpuRuntime
