"""OpenVINO on the CPU, in FP32, bf16 or INT8."""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from math import ceil
from queue import SimpleQueue
from typing import Any

import numpy as np

from fgvc.agreement import Outputs
from fgvc.bundle import GraphFile
from fgvc.errors import RuntimeUnavailableError
from fgvc.machine import usable_cores
from fgvc.runtimes.base import Images, Runtime, RuntimeOptions, require_cpu
from fgvc.runtimes.startup import check_against_fp32

_CONVERTER = "openvino.tools.ovc"


def import_openvino() -> Any:
    """Without its converter, whose import sends an event to Google Analytics and writes an id.

    OpenVINO has no switch for that, but it bears the converter's absence.
    """
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        del sys.modules[_CONVERTER]


@cache
def _core() -> Any:
    return import_openvino().Core()


def has_bf16() -> bool:
    """Whether this CPU has instructions for it. Others would emulate it, slowly."""
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoRuntime(Runtime):
    """Under load each core takes whole images. A lone image is spread over all cores.

    The graph is compiled for one image, since fixed shapes are faster and batches are not.
    """

    name = "openvino"
    # One call's images are queued while the other's run, so no core waits for the slowest.
    concurrency = 2

    def __init__(self, file: GraphFile, options: RuntimeOptions) -> None:
        if file.precision == "bf16" and not has_bf16():
            raise RuntimeUnavailableError("This CPU has no bf16 instructions. Use --variant fp32.")
        self._cores = options.threads or usable_cores()
        self.max_batch = self._cores * ceil(self.max_batch / self._cores)
        super().__init__(file, options)
        model = _core().read_model(file.path)
        model.reshape({name: [1, *file.image_shape] for name in file.graph.inputs})
        spread = self._compile(model, streams=1)
        apart = self._compile(model, self._cores) if self._cores > 1 else spread
        self._lone = spread.create_infer_request()
        self._idle: SimpleQueue[list[Any]] = SimpleQueue()
        for _ in range(self.concurrency):
            self._idle.put([apart.create_infer_request() for _ in range(self.max_batch)])
        checked = {(v.graph, v.variant, v.runtime) for v in file.bundle.manifest.verifications}
        if file.precision == "fp32" and (file.graph_name, "fp32", self.name) not in checked:
            check_against_fp32(self, [1])

    def _compile(self, model: Any, streams: int) -> Any:
        # An INT8 graph's float layers use bf16 if export found that the whole graph bears it.
        bears_bf16 = "bf16" in self.file.bundle.variants(self.file.graph_name, self.name)
        in_bf16 = self.file.precision != "fp32" and bears_bf16 and has_bf16()
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if in_bf16 else "f32",
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": self._cores,
            "ENABLE_HYPER_THREADING": streams > 1,
            # Decoding and other models share the cores.
            "ENABLE_CPU_PINNING": False,
        }
        return _core().compile_model(model, "CPU", settings)

    def _run(self, inputs: Sequence[Images]) -> Outputs:
        graph, count = self.file.graph, len(inputs[0])
        outputs = {n: np.empty((count, *shape), np.float32) for n, shape in graph.outputs.items()}

        def fill(request: Any, row: int) -> None:
            for name, images in zip(graph.inputs, inputs, strict=True):
                request.get_tensor(name).data[0] = images[row]

        def collect(request: Any, row: int) -> None:
            for name, values in outputs.items():
                values[row] = request.get_tensor(name).data[0]

        requests = self._idle.get()
        try:
            alone = self._idle.qsize() == self.concurrency - 1
            if alone and count <= max(1, self._cores // 2):
                for row in range(count):
                    fill(self._lone, row)
                    self._lone.infer(share_outputs=True)
                    collect(self._lone, row)
            else:
                for row, request in enumerate(requests[:count]):
                    fill(request, row)
                    request.start_async()
                for row, request in enumerate(requests[:count]):
                    request.wait()
                    collect(request, row)
        finally:
            self._idle.put(requests)
        return outputs


def runtime_for(options: RuntimeOptions) -> type[Runtime]:
    require_cpu("openvino", options)
    _core()
    return OpenVinoRuntime
