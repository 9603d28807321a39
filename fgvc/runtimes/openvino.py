"""OpenVINO on the CPU, in FP32, bf16 or INT8."""

import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from math import ceil
from queue import SimpleQueue
from typing import Any

import numpy as np

from fgvc._support.machine import usable_cores
from fgvc.bundle import GraphFile
from fgvc.bundle.agreement import Outputs
from fgvc.errors import RuntimeUnavailableError
from fgvc.runtimes.base import Images, Runtime, RuntimeOptions, concatenate, require_cpu
from fgvc.runtimes.startup import check_against_fp32

_CONVERTER = "openvino.tools.ovc"
# Images that are spread over the cores in turn. One image cannot keep very many cores busy.
_MOST_SPREAD = 4
# Below this input size, a core takes up to so many images at once: a fifth faster at 112 px.
_LEAST_UNGROUPED, _GROUP = 224, 4
# More cores seldom have that many images waiting for each.
_MOST_GROUPING_CORES = 8
# The bindings set up some calls on first use, with a C++ lock held and Python's let go. Two threads
# that make such a call at once deadlock, so each runtime first makes all of them under this lock.
_FIRST_CALLS = threading.Lock()


def import_openvino() -> Any:
    """Without its converter, whose import sends an event to Google Analytics and writes an id.

    OpenVINO has no switch for that, but it works without the converter.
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
    """Under load each core takes its own images. A lone image is spread over all cores.

    The graph is compiled for one image, since fixed shapes are faster. But a small image has so
    little work for each weight that a core is faster on a few at once.
    """

    name = "openvino"
    # One call's images are queued while the other's run, so no core waits for the slowest.
    concurrency = 2

    def __init__(self, file: GraphFile, options: RuntimeOptions) -> None:
        if file.precision == "bf16" and not has_bf16():
            raise RuntimeUnavailableError("This CPU has no bf16 instructions. Use --variant fp32.")
        self._cores = options.threads or usable_cores()
        groups = file.graph.size < _LEAST_UNGROUPED and self._cores <= _MOST_GROUPING_CORES
        if groups:
            # One call at a time, so that the waiting images add up to groups.
            self.concurrency, self.max_batch = 1, _GROUP * self._cores
        else:
            self.max_batch = self._cores * ceil(self.max_batch / self._cores)
        super().__init__(file, options)
        model = _core().read_model(file.path)
        # For a lone image too: other shapes round otherwise, and answers would depend on the load.
        batch = -1 if groups else 1
        model.reshape({name: [batch, *file.image_shape] for name in file.graph.inputs})
        spread = self._compile(model, streams=1)
        streams = min(self._cores, self.concurrency * self.max_batch)
        apart = self._compile(model, streams) if streams > 1 else spread
        self._lone: Any = spread.create_infer_request()
        self._idle: SimpleQueue[list[Any]] = SimpleQueue()
        each = streams if groups else self.max_batch
        for _ in range(self.concurrency):
            self._idle.put([apart.create_infer_request() for _ in range(each)])
        blank = [np.zeros((1, *file.image_shape), np.uint8)] * len(file.graph.inputs)
        with _FIRST_CALLS:
            self._in_turn(blank)
            self._side_by_side(blank, [apart.create_infer_request()])
        checked = {(v.graph, v.variant, v.runtime) for v in file.bundle.manifest.verifications}
        if file.precision == "fp32" and (file.graph_name, "fp32", self.name) not in checked:
            check_against_fp32(self, [1])

    def close(self) -> None:
        super().close()
        # Holding every set of requests means that no call is in flight. They hold the weights.
        held = [self._idle.get() for _ in range(self.concurrency)]
        self._lone = None
        for _ in held:
            self._idle.put([])

    def _compile(self, model: Any, streams: int) -> Any:
        # An INT8 graph's float layers use bf16 if export found that the whole graph passes in it.
        offers_bf16 = "bf16" in self.file.bundle.variants(self.file.graph_name, self.name)
        in_bf16 = self.file.precision != "fp32" and offers_bf16 and has_bf16()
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
        requests, count = self._idle.get(), len(inputs[0])
        try:
            self._require_open()  # It may have been closed while this call waited.
            alone = self._idle.qsize() == self.concurrency - 1
            if alone and count <= max(1, min(self._cores // 2, _MOST_SPREAD)):
                return self._in_turn(inputs)
            return self._side_by_side(inputs, requests[:count])
        finally:
            self._idle.put(requests)

    def _in_turn(self, inputs: Sequence[Images]) -> Outputs:
        parts = []
        for row in range(len(inputs[0])):
            self._fill(self._lone, inputs, [row])
            self._lone.infer(share_outputs=True)
            parts.append(self._outputs(self._lone))
        return concatenate(parts)

    def _side_by_side(self, inputs: Sequence[Images], requests: Sequence[Any]) -> Outputs:
        # Whatever happens, Ctrl-C too: a request that still runs cannot be filled again.
        with ExitStack() as started:
            groups = np.array_split(range(len(inputs[0])), len(requests))
            for request, rows in zip(requests, groups, strict=True):
                self._fill(request, inputs, rows.tolist())
                request.start_async()
                started.callback(request.wait)
        return concatenate([self._outputs(request) for request in requests])

    def _fill(self, request: Any, inputs: Sequence[Images], rows: Sequence[int]) -> None:
        for name, images in zip(self.file.graph.inputs, inputs, strict=True):
            tensor = request.get_tensor(name)
            tensor.shape = len(rows), *self.file.image_shape
            np.stack([images[row] for row in rows], out=tensor.data)

    def _outputs(self, request: Any) -> Outputs:
        return {name: request.get_tensor(name).data.copy() for name in self.file.graph.outputs}


def runtime_for(options: RuntimeOptions) -> type[Runtime]:
    require_cpu("openvino", options)
    _core()
    return OpenVinoRuntime
