"""TensorRT 10 and 11 through their own API, with engines cached in the bundle."""

import logging
from collections.abc import Callable

import tensorrt as trt
from cuda.bindings import runtime as cudart

from fgvc.bundle import GraphFile
from fgvc.errors import RuntimeUnavailableError, install_command
from fgvc.runtimes.base import Runtime, RuntimeOptions
from fgvc.runtimes.engines import engine_path, store_engine
from fgvc.runtimes.gpu import checked, find_gpu
from fgvc.runtimes.replay import GpuRuntime, Launch

logger = logging.getLogger(__name__)

# TensorRT keeps the first logger that it is given for the life of the process.
_TRT_LOGGER = trt.Logger(trt.Logger.WARNING)


class TensorRtRuntime(GpuRuntime):
    name = "tensorrt"

    def __init__(self, file: GraphFile, options: RuntimeOptions) -> None:
        self._new_plan: bytes | None = None
        super().__init__(file, options)
        # Only now has the engine passed its check against the FP32 graph.
        if self._new_plan is not None:
            store_engine(self.engine_path, self._new_plan)
            self._new_plan = None

    def _load(self) -> None:
        gpu = f"{self.gpu.name}-{self.gpu.capability}"
        self.engine_path = engine_path(self.file, trt.__version__, gpu, self.max_batch)
        runtime = trt.Runtime(_TRT_LOGGER)
        engine = None
        if self.engine_path.is_file():
            engine = runtime.deserialize_cuda_engine(self.engine_path.read_bytes())
        if engine is None:
            logger.info("Building a TensorRT engine for %s. This can take minutes.", self.gpu.name)
            self._new_plan = _build(self.file, self.max_batch)
            engine = runtime.deserialize_cuda_engine(self._new_plan)
            _require(engine is not None, "load the engine that it built")
        self._engine: trt.ICudaEngine = engine
        self._contexts: list[trt.IExecutionContext] = []
        # The contexts share one stream, so they never run at once and can share scratch memory.
        self._scratch_bytes = self._engine.device_memory_size_v2
        self._scratch = self._device_memory(max(self._scratch_bytes, 1))
        # These run in reverse: contexts must go before their engine, and it before its runtime.
        self._resources.callback(lambda: runtime)
        self._resources.callback(delattr, self, "_engine")
        self._resources.callback(self._contexts.clear)

    def _capture(self, size: int) -> Launch:
        # A graph captures its context's state, so each size has its own.
        context = self._engine.create_execution_context(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        _require(context is not None, "create an execution context")
        self._contexts.append(context)
        profile = 0 if size == 1 else 1
        _require(context.set_optimization_profile_async(profile, self.stream), "select a profile")
        context.set_device_memory(self._scratch, self._scratch_bytes)
        for name, buffer in self.inputs.items():
            shape = trt.Dims([size, *buffer.row_shape])
            _require(context.set_input_shape(name, shape), f"set the shape of '{name}'")
        for name, buffer in (self.inputs | self.outputs).items():
            _require(context.set_tensor_address(name, buffer.address), f"bind '{name}'")

        def enqueue() -> None:
            _require(context.execute_async_v3(self.stream), f"run a batch of {size}")

        enqueue()  # The first run after a change of shape does work that cannot be captured.
        checked(cudart.cudaStreamSynchronize(self.stream))
        return self._as_graph(enqueue)

    def _as_graph(self, enqueue: Callable[[], None]) -> Launch:
        mode = cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        checked(cudart.cudaStreamBeginCapture(self.stream, mode))
        try:
            enqueue()
        finally:
            captured = cudart.cudaStreamEndCapture(self.stream)
        graph = self._own(captured, cudart.cudaGraphDestroy)
        executable = self._own(cudart.cudaGraphInstantiate(graph, 0), cudart.cudaGraphExecDestroy)
        return lambda: checked(cudart.cudaGraphLaunch(executable, self.stream))


def runtime_for(options: RuntimeOptions) -> type[Runtime]:
    if int(trt.__version__.split(".")[0]) not in (10, 11):
        raise RuntimeUnavailableError(
            f"TensorRT {trt.__version__} is installed, but version 10 or 11 is needed. "
            f"Run {install_command('gpu,tensorrt')}."
        )
    find_gpu(options.gpu_index)
    return TensorRtRuntime


def _build(file: GraphFile, max_batch: int) -> bytes:
    builder = trt.Builder(_TRT_LOGGER)
    # The file's own types set the precision: version 11 has no FP16 flag. This flag's number
    # differs between versions 10 and 11.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _TRT_LOGGER)
    if not parser.parse_from_file(str(file.path)):
        faults = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise RuntimeUnavailableError(
            f"TensorRT cannot read {file.path}: {faults}. Use the cuda runtime."
        )
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    # A lone image gets kernels of its own; all other sizes share those tuned for a full batch.
    for smallest, largest in [(1, 1), (2, max_batch)][: min(max_batch, 2)]:
        profile = builder.create_optimization_profile()
        low, high = (trt.Dims([batch, *file.image_shape]) for batch in (smallest, largest))
        for name in file.graph.inputs:
            profile.set_shape(name, low, high, high)
        _require(config.add_optimization_profile(profile) >= 0, "add a profile")
    plan = builder.build_serialized_network(network, config)
    _require(plan is not None, "build an engine")
    return bytes(plan)


def _require(succeeded: bool, action: str) -> None:
    """TensorRT reports failure by a return value, and the reason through its logger."""
    if not succeeded:
        raise RuntimeUnavailableError(
            f"TensorRT could not {action}; its log above says why. If memory ran out, lower "
            "--max-batch. Otherwise use the cuda runtime."
        )
