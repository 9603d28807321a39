"""ONNX Runtime on the CPU."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import ceil

import numpy as np
import onnxruntime

from fgvc._support.machine import usable_cores
from fgvc.bundle import GraphFile
from fgvc.bundle.agreement import Outputs
from fgvc.runtimes.base import Images, Runtime, RuntimeOptions, concatenate, require_cpu

_LARGEST_BATCHED = 256


def session_options() -> onnxruntime.SessionOptions:
    # The environment variable comes too late if the caller imported ONNX Runtime before fgvc.
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    return options


class CpuRuntime(Runtime):
    """A lone image is spread over all cores. In an INT8 batch, each core takes whole images.

    Integer operators are so short that cores would spend much of their time waiting for each other.
    """

    name = "cpu"

    def __init__(self, file: GraphFile, options: RuntimeOptions) -> None:
        self._cores = options.threads or usable_cores()
        if file.precision == "int8":
            self.max_batch = self._cores * ceil(self.max_batch / self._cores)
        elif file.graph.size > _LARGEST_BATCHED:
            # A batch of large float maps falls out of the cache, and is slower than its images.
            self.max_batch = 1
        super().__init__(file, options)
        self._all_cores = self._open(self._cores)
        apart = file.precision == "int8" and 1 < self._cores <= self.max_batch
        self._one_core = self._open(1) if apart else None
        self._threads = ThreadPoolExecutor(self._cores, "fgvc-cpu")

    def close(self) -> None:
        super().close()
        self._threads.shutdown()

    def _open(self, threads: int) -> onnxruntime.InferenceSession:
        settings = session_options()
        settings.intra_op_num_threads = threads
        # Threads that spin while they wait take the cores from decoding and from other graphs.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        settings.add_session_config_entry("session.intra_op.spin_duration_us", "50")
        own = self.file.bundle.variants(self.file.graph_name, self.name)
        if self.file.path.name not in own.values():
            # As the reference for TensorRT's INT8. Integer kernels could saturate on its 8 bits.
            settings.add_session_config_entry("session.disable_quant_qdq", "1")
        return onnxruntime.InferenceSession(self.file.path, settings, ["CPUExecutionProvider"])

    def _run(self, inputs: Sequence[Images]) -> Outputs:
        graph, count = self.file.graph, len(inputs[0])

        def compute(session: onnxruntime.InferenceSession, rows: slice) -> Outputs:
            batches = (np.asarray(images[rows]) for images in inputs)
            feed = dict(zip(graph.inputs, batches, strict=True))
            return dict(zip(graph.outputs, session.run(list(graph.outputs), feed), strict=True))

        each, left = divmod(count, self._cores)
        if not each or self._one_core is None:
            return compute(self._all_cores, slice(None))
        shares = [slice(start, start + each) for start in range(0, count - left, each)]
        parts = list(self._threads.map(partial(compute, self._one_core), shares))
        if left:
            parts.append(compute(self._all_cores, slice(-left, None)))
        return concatenate(parts)


def runtime_for(options: RuntimeOptions) -> type[Runtime]:
    require_cpu("cpu", options)
    return CpuRuntime
