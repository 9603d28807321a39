"""TensorRT 10 and 11 through their own API, with engines cached in the bundle."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import tensorrt as trt
from cuda.bindings import runtime as cudart

from fgvc.bundle import GraphFile
from fgvc.errors import RuntimeUnavailableError, VerificationError, install_command
from fgvc.runtimes.base import Runtime, RuntimeOptions
from fgvc.runtimes.gpu.device import checked, find_gpu
from fgvc.runtimes.gpu.engines import engine_path, read_engine, store_engine
from fgvc.runtimes.gpu.replay import DeviceBuffer, GpuRuntime, Launch

logger = logging.getLogger(__name__)

# TensorRT keeps the first logger that it is given for the life of the process.
_TRT_LOGGER = trt.Logger(trt.Logger.WARNING)

T = TypeVar("T")


class TensorRtRuntime(GpuRuntime):
    name = "tensorrt"

    def __init__(self, file: GraphFile, options: RuntimeOptions) -> None:
        gpu = find_gpu(options.gpu_index)
        max_batch = options.max_batch or self.max_batch
        self.engine_path = engine_path(
            file, trt.__version__, f"{gpu.name}-{gpu.capability}", max_batch
        )
        if cached := read_engine(self.engine_path):
            try:
                self._start_engine(cached, file, options)
                return
            except (RuntimeUnavailableError, VerificationError) as error:
                logger.warning("%s failed, so it is built again. %s", self.engine_path, error)
        logger.info("Building a TensorRT engine for %s. This can take minutes.", gpu.name)
        checked(cudart.cudaSetDevice(gpu.number))
        plan = build_engine(file.path, file.graph.inputs, file.image_shape, max_batch)
        self._start_engine(plan, file, options)
        # Only now has the engine passed its check against the FP32 graph.
        store_engine(self.engine_path, plan)

    def _start_engine(self, plan: bytes, file: GraphFile, options: RuntimeOptions) -> None:
        self._plan = plan
        super().__init__(file, options)
        del self._plan

    def _load(self) -> None:
        # The bindings keep a runtime alive for its engine, and an engine for its contexts.
        self._engine = _create(trt.Runtime).deserialize_cuda_engine(self._plan)
        self._resources.callback(delattr, self, "_engine")
        _require(self._engine is not None, "load the engine")
        # The contexts share one stream, so they never run at once and can share scratch memory.
        self._scratch_bytes = self._engine.device_memory_size_v2
        self._scratch = self._device_memory(max(self._scratch_bytes, 1))
        self._contexts: dict[int, trt.IExecutionContext] = {}
        self._resources.callback(self._contexts.clear)

    def _capture(self, size: int) -> Launch:
        # A graph captures its context's state, so each size has its own.
        self._contexts[size] = self._context_for(size)

        def enqueue() -> None:
            _require(self._contexts[size].execute_async_v3(self.stream), f"run a batch of {size}")

        enqueue()  # The first run after a change of shape does work that cannot be captured.
        checked(cudart.cudaStreamSynchronize(self.stream))
        if replay := self._as_graph(enqueue):
            return replay
        logger.warning(
            "A batch of %d cannot be captured as a CUDA graph, so its kernels are launched one "
            "by one, which is slower.",
            size,
        )
        return enqueue

    def _context_for(self, size: int) -> trt.IExecutionContext:
        context = self._engine.create_execution_context(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        _require(context is not None, "create an execution context")
        try:
            # From version 10 on, several contexts may use one profile.
            context.set_optimization_profile_async(0 if size == 1 else 1, self.stream)
        except RuntimeError as error:  # Unlike the calls around it, this one raises.
            raise _failure("select a profile") from error
        for name, buffer in self.inputs.items():
            shape = trt.Dims([size, *buffer.row_shape])
            _require(context.set_input_shape(name, shape), f"set the shape of '{name}'")
        context.set_device_memory(self._scratch, self._scratch_bytes)
        for name, buffer in (self.inputs | self.outputs).items():
            _require(context.set_tensor_address(name, buffer.address), f"bind '{name}'")
            self._require_fit(context, name, buffer, size)
        return context

    def _require_fit(
        self, context: trt.IExecutionContext, name: str, buffer: DeviceBuffer, size: int
    ) -> None:
        """TensorRT is given only an address, so it would write past the end of a small buffer."""
        dtype, shape = self._engine.get_tensor_dtype(name), context.get_tensor_shape(name)
        types = {"uint8": trt.DataType.UINT8, "float32": trt.DataType.FLOAT}
        expected = (size, *buffer.row_shape)
        if dtype != types[buffer.dtype.name] or shape != expected:
            raise VerificationError(
                f"The engine for {self.file.path.name} has '{name}' as {dtype.name} {shape}, not "
                f"{buffer.dtype} {expected}. Use the cuda runtime."
            )

    def _as_graph(self, enqueue: Launch) -> Launch | None:
        """None if the engine does something that a capture forbids, such as synchronising."""
        mode = cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        checked(cudart.cudaStreamBeginCapture(self.stream, mode))
        try:
            enqueue()
            whole = True
        except RuntimeUnavailableError:
            whole = False
        finally:
            captured = cudart.cudaStreamEndCapture(self.stream)
        if captured[0] == cudart.cudaError_t.cudaErrorStreamCaptureInvalidated:
            cudart.cudaGetLastError()  # Clears it, or the next caller to ask would be blamed.
            return None
        graph = self._own(captured, cudart.cudaGraphDestroy)
        if not whole:
            return None
        executable = self._own(cudart.cudaGraphInstantiate(graph, 0), cudart.cudaGraphExecDestroy)
        return lambda: checked(cudart.cudaGraphLaunch(executable, self.stream))


def runtime_for(options: RuntimeOptions) -> type[Runtime]:
    version = tuple(int(part) for part in trt.__version__.split(".")[:2])
    if not (10, 16) <= version < (12, 0):
        raise RuntimeUnavailableError(
            f"TensorRT {trt.__version__} is installed, but 10.16 or 11 is needed. "
            f"Run {install_command('gpu,tensorrt')}."
        )
    find_gpu(options.gpu_index)
    return TensorRtRuntime


def build_engine(
    path: Path, inputs: Sequence[str], image_shape: Sequence[int], max_batch: int
) -> bytes:
    builder = _create(trt.Builder)
    # The file's own types set the precision: version 11 has no FP16 flag. This flag's number
    # differs between versions 10 and 11.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _TRT_LOGGER)
    if not parser.parse_from_file(str(path)):
        faults = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise RuntimeUnavailableError(
            f"TensorRT cannot read {path}: {faults}. Use the cuda runtime."
        )
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    # A lone image gets kernels of its own; all other sizes share those tuned for a full batch.
    for smallest, largest in [(1, 1), (2, max_batch)][: min(max_batch, 2)]:
        profile = builder.create_optimization_profile()
        low, high = (trt.Dims([batch, *image_shape]) for batch in (smallest, largest))
        for name in inputs:
            profile.set_shape(name, low, high, high)
        _require(config.add_optimization_profile(profile) >= 0, "add a profile")
    plan = builder.build_serialized_network(network, config)
    _require(plan is not None, "build an engine")
    return bytes(plan)


def _create(kind: Callable[[trt.ILogger], T]) -> T:
    try:
        return kind(_TRT_LOGGER)
    except TypeError as error:  # How the bindings report that the library gave them nothing.
        raise RuntimeUnavailableError(
            f"TensorRT {trt.__version__} cannot start; its log above says why. It needs a Turing "
            "or newer GPU and driver r580 or later. Fix that, or use the cuda runtime."
        ) from error


def _require(succeeded: bool, action: str) -> None:
    """TensorRT reports failure by a return value, and the reason through its logger."""
    if not succeeded:
        raise _failure(action)


def _failure(action: str) -> RuntimeUnavailableError:
    return RuntimeUnavailableError(
        f"TensorRT could not {action}; its log above says why. If memory ran out, lower "
        "--max-batch. Otherwise use the cuda runtime."
    )
