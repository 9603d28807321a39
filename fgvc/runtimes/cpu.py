"""ONNX Runtime on the CPU."""

from collections.abc import Sequence

import numpy as np
import onnxruntime

from fgvc.agreement import Outputs
from fgvc.bundle import GraphFile
from fgvc.errors import RuntimeUnavailableError
from fgvc.machine import usable_cores
from fgvc.runtimes.base import Images, Runtime, RuntimeOptions

_LARGEST_BATCHED = 256


def session_options() -> onnxruntime.SessionOptions:
    # The environment variable comes too late if the caller imported ONNX Runtime before fgvc.
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    return options


class CpuRuntime(Runtime):
    name = "cpu"

    def __init__(self, file: GraphFile, options: RuntimeOptions) -> None:
        # A batch of large float maps falls out of the cache, and is slower than its images alone.
        if file.precision != "int8" and file.graph.size > _LARGEST_BATCHED:
            self.max_batch = 1
        super().__init__(file, options)
        settings = session_options()
        settings.intra_op_num_threads = options.threads or usable_cores()
        # Threads that spin while they wait take the cores from decoding and from other graphs.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        settings.add_session_config_entry("session.intra_op.spin_duration_us", "50")
        self._session = onnxruntime.InferenceSession(
            file.path, settings, providers=["CPUExecutionProvider"]
        )

    def _run(self, inputs: Sequence[Images]) -> Outputs:
        graph = self.file.graph
        feed = {name: np.asarray(images) for name, images in zip(graph.inputs, inputs, strict=True)}
        return dict(zip(graph.outputs, self._session.run(list(graph.outputs), feed), strict=True))


def runtime_for(options: RuntimeOptions) -> type[Runtime]:
    if options.device.startswith("cuda"):
        raise RuntimeUnavailableError(
            f"The cpu runtime cannot run on {options.device}. Use the cuda runtime."
        )
    return CpuRuntime
