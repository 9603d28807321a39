"""ONNX Runtime's CUDA provider, bound to the shared device buffers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import onnx_ir
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from fgvc.errors import RuntimeUnavailableError, install_command
from fgvc.runtimes.base import Runtime, RuntimeOptions
from fgvc.runtimes.cpu import session_options
from fgvc.runtimes.gpu.device import find_gpu
from fgvc.runtimes.gpu.fusion import fused_model
from fgvc.runtimes.gpu.replay import GpuRuntime, Launch

_PROVIDER = "CUDAExecutionProvider"
_ERRORS, _FATAL = 3, 4
_FAILURES = (
    RuntimeError,
    native.Fail,
    native.EPFail,
    native.RuntimeException,
    native.NotImplemented,
)


class CudaRuntime(GpuRuntime):
    name = "cuda"

    def _tuning(self) -> str | None:
        return "fused operators"

    def _load(self) -> None:
        source: Path | bytes = self.file.path
        if self.tuned:
            source = onnx_ir.to_proto(fused_model(self.file.path)).SerializeToString()
        # ONNX Runtime keeps CUDA graphs per thread, and would capture again on any other.
        self._thread = self._resources.enter_context(ThreadPoolExecutor(1, "fgvc-cuda"))
        with redirect_stdout(StringIO()) as loader_output:
            onnxruntime.preload_dlls()
        # Why a provider is dropped is only ever logged, as an error of the process-wide logger.
        onnxruntime.set_default_logger_severity(_ERRORS)
        half = self.file.precision == "fp16"
        provider = {
            "device_id": self.gpu.number,
            "user_compute_stream": str(self.stream),
            "enable_cuda_graph": 1,
            "cudnn_conv_algo_search": "HEURISTIC",
            # Off, convolutions of any type lose the tensor cores. On, FP32 parts are rounded, which
            # neither the FP32 variant nor a search among near-equal candidates can bear. A fallback
            # plan may use TF32 even so, which is left to the start-up check.
            "use_tf32": int(half and not self.file.graph.choices),
        }
        # Tensor cores want channels last. But in that layout ONNX Runtime may move arithmetic on
        # shapes to the GPU, and then cannot capture the graph.
        for channels_last in (1, 0) if half else (0,):
            try:
                self._session = self._open(source, provider | {"prefer_nhwc": channels_last})
                break
            except _FAILURES as error:
                if not channels_last:
                    raise RuntimeUnavailableError(
                        f"ONNX Runtime cannot run {self.file.path} on {self.gpu}: {error}"
                    ) from error
        self._resources.callback(delattr, self, "_session")
        # Without its libraries the provider is dropped with a log line, whatever the settings.
        if self._session.get_providers()[0] != _PROVIDER:
            raise RuntimeUnavailableError(
                "ONNX Runtime could not load CUDA 13 and cuDNN 9, and would have run on the CPU. "
                f"Run {install_command('gpu')}. {loader_output.getvalue()}".strip()
            )
        # From now on it would log each fused convolution that cuDNN lacks, and run another plan.
        # What really fails is raised as well.
        onnxruntime.set_default_logger_severity(_FATAL)

    def _open(
        self, source: Path | bytes, provider: dict[str, object]
    ) -> onnxruntime.InferenceSession:
        options = session_options()
        options.log_severity_level = _FATAL
        return onnxruntime.InferenceSession(
            source, options, [(_PROVIDER, provider)], enable_fallback=0
        )

    def _capture(self, size: int) -> Launch:
        binding = self._session.io_binding()
        for bind, buffers in (binding.bind_input, self.inputs), (binding.bind_output, self.outputs):
            for name, buffer in buffers.items():
                shape = [size, *buffer.row_shape]
                bind(name, "cuda", self.gpu.number, buffer.dtype.type, shape, buffer.address)
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(size))
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")

        def launch() -> None:
            self._thread.submit(self._session.run_with_iobinding, binding, options).result()

        try:
            launch()  # The first call with a new id warms up and captures.
        except _FAILURES as error:
            raise RuntimeUnavailableError(
                f"ONNX Runtime cannot run a batch of {size} on {self.gpu}: {error} "
                "If memory ran out, lower --max-batch. "
                f"If cuDNN is missing, run {install_command('gpu')}."
            ) from error
        return launch


def runtime_for(options: RuntimeOptions) -> type[Runtime]:
    find_gpu(options.gpu_index)
    if _PROVIDER not in onnxruntime.get_available_providers():
        raise RuntimeUnavailableError(
            "The installed ONNX Runtime has no CUDA provider. Run `pip uninstall onnxruntime "
            f"onnxruntime-gpu`, then {install_command('gpu')}."
        )
    return CudaRuntime
