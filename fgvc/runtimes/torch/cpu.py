"""The torch runtime on the CPU. It is slow, but lets a machine without a GPU check a bundle."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch

from fgvc.bundle import GraphFile
from fgvc.bundle.agreement import Outputs
from fgvc.runtimes.base import Images, Runtime, RuntimeOptions
from fgvc.runtimes.torch.network import Network


class TorchCpuRuntime(Runtime):
    name = "torch"

    def __init__(self, file: GraphFile, options: RuntimeOptions) -> None:
        super().__init__(file, options)
        self._module_for = cache(Network(file.path, torch.device("cpu")).module_for)

    def _run(self, inputs: Sequence[Images]) -> Outputs:
        module = self._module_for(len(inputs[0]))
        outputs = module(*(torch.from_numpy(np.array(images)) for images in inputs))
        return {name: outputs[name].numpy() for name in self.file.graph.outputs}
