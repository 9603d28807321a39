"""Stand-ins for the CUDA runtime and for TensorRT's engines. They prove nothing about either.

"Device" memory is host memory, and an "engine" is an ONNX file that ONNX Runtime runs on the CPU.
That is enough to drive our own decisions: the order of copies, and when to build and cache.
"""

import ctypes
import threading
from enum import Enum
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime

MAGIC = b"stand-in"
DataType = Enum(
    "DataType", {"UINT8": "tensor(uint8)", "FLOAT": "tensor(float)", "HALF": "tensor(float16)"}
)


class Cuda:
    """Replaces functions of `cuda.bindings.runtime`. A graph is a list of Python calls.

    A stream's work is put off until something waits for it, so a missing wait gives wrong answers.
    """

    def __init__(self, errors):
        self.errors = errors
        self.memory = {}
        self.streams = {}
        self.capture = None
        self.invalidated = False
        self.replays = 0
        self.gpu = SimpleNamespace(name=b"Stand-in GPU", major=9, minor=0)

    def functions(self):
        lock = threading.Lock()

        def ok(function):
            def call(*arguments):
                with lock:
                    return self.errors.cudaSuccess, function(*arguments)

            return call

        idle = """SetDevice StreamDestroy EventDestroy GraphDestroy GraphExecDestroy MemsetAsync
            GetLastError"""
        functions = {
            **{name: lambda *_: None for name in idle.split()},
            "GetDeviceCount": lambda: 1,
            "GetDeviceProperties": lambda _: self.gpu,
            "StreamCreateWithFlags": self._new_stream,
            "StreamSynchronize": lambda stream: self._finish(list(self.streams[stream])),
            "EventCreateWithFlags": lambda _: SimpleNamespace(work=[]),
            "EventRecord": lambda event, stream: setattr(event, "work", list(self.streams[stream])),
            "EventSynchronize": lambda event: self._finish(event.work),
            "StreamWaitEvent": lambda stream, event, _: self.enqueue(
                stream, self._finish, event.work
            ),
            "Malloc": self._allocate,
            "MallocHost": self._allocate,
            "Free": self.memory.pop,
            "FreeHost": self.memory.pop,
            "MemcpyAsync": lambda target, source, size, _, stream: self.enqueue(
                stream, ctypes.memmove, target, source, size
            ),
            "StreamBeginCapture": lambda *_: setattr(self, "capture", []),
            "GraphInstantiate": lambda graph, _: graph,
            "GraphLaunch": self._replay,
        }
        wrapped = {f"cuda{name}": ok(function) for name, function in functions.items()}
        return wrapped | {"cudaStreamEndCapture": self._end_capture}

    def enqueue(self, stream, function, *arguments):
        self.streams[stream].append(cache(lambda: function(*arguments)))  # It runs once.

    def _finish(self, work):
        for step in work:
            step()

    def _new_stream(self, _flags):
        self.streams[number := len(self.streams) + 1] = []
        return number

    def array(self, address, dtype, shape):
        return np.ndarray(shape, dtype, self.memory[address])

    def _allocate(self, size):
        block = np.zeros(size, np.uint8)
        self.memory[block.ctypes.data] = block
        return block.ctypes.data

    def _end_capture(self, _stream):
        graph, self.capture = self.capture, None
        if self.invalidated:
            return self.errors.cudaErrorStreamCaptureInvalidated, None
        return self.errors.cudaSuccess, graph

    def _replay(self, graph, stream):
        self.replays += 1
        self.enqueue(stream, self._finish, graph)


class TensorRt:
    """Takes the place of the module `tensorrt`. `build` takes the place of our `build_engine`."""

    def __init__(self, cuda):
        self.__version__ = "11.4.0.106"
        self.starts = True
        self.capturable = True
        self.plan_for = lambda path: MAGIC + Path(path).read_bytes()
        self.cuda = cuda
        self.builds = 0

        self.ILogger = self.IExecutionContext = object
        self.Logger = type("Logger", (), {"WARNING": 2, "__init__": lambda *_: None})
        self.Dims, self.DataType = tuple, DataType
        self.ExecutionContextAllocationStrategy = SimpleNamespace(USER_MANAGED=2)
        self.Runtime = self._runtime

    def build(self, path, *_):
        self.builds += 1
        return self.plan_for(path)

    def _runtime(self, _logger):
        if not self.starts:
            raise TypeError("pybind11::init(): factory function returned nullptr")
        return SimpleNamespace(
            deserialize_cuda_engine=lambda plan: (
                _Engine(self, plan) if plan.startswith(MAGIC) else None
            )
        )


class _Engine:
    device_memory_size_v2 = 256

    def __init__(self, trt, plan):
        self.trt = trt
        self.session = onnxruntime.InferenceSession(plan.removeprefix(MAGIC))
        ports = self.session.get_inputs() + self.session.get_outputs()
        self.ports = {port.name: port for port in ports}

    def get_tensor_dtype(self, name):
        return DataType(self.ports[name].type)

    def create_execution_context(self, _strategy):
        return _Context(self)


class _Context:
    def __init__(self, engine):
        self.engine, self.cuda = engine, engine.trt.cuda
        self.addresses = {}
        self.set_optimization_profile_async = self.set_device_memory = lambda *_: True

    def set_input_shape(self, name, shape):
        self.batch = shape[0]
        return name in self.engine.ports

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return name in self.engine.ports

    def get_tensor_shape(self, name):
        return (self.batch, *self.engine.ports[name].shape[1:])

    def execute_async_v3(self, stream):
        if self.cuda.capture is None:
            self.cuda.enqueue(stream, self._compute)
        elif self.engine.trt.capturable:
            self.cuda.capture.append(self._compute)
        else:
            return False
        return True

    def _compute(self):
        session = self.engine.session
        feed = {port.name: self._array(port.name, np.uint8) for port in session.get_inputs()}
        for port, values in zip(session.get_outputs(), session.run(None, feed), strict=True):
            self._array(port.name, np.float32)[:] = values

    def _array(self, name, dtype):
        return self.cuda.array(self.addresses[name], dtype, self.get_tensor_shape(name))
