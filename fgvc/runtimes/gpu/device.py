"""Finding a GPU, and calling the CUDA runtime with every result checked."""

import os
from typing import Any, NamedTuple

from cuda.bindings import runtime as cudart

from fgvc.errors import FgvcError, RuntimeUnavailableError, too_old

# The compute capability that CUDA 13 needs, though its driver still runs older GPUs.
OLDEST_GPU = (7, 5)


class Gpu(NamedTuple):
    number: int
    name: str
    capability: str

    def __str__(self) -> str:
        return f"cuda:{self.number}, {self.name}"


def checked(result: tuple[Any, ...]) -> Any:
    """Unpack the `(status, value)` or `(status,)` that each call of the bindings returns."""
    status = result[0]
    if status == cudart.cudaError_t.cudaSuccess:
        return result[-1]
    if status == cudart.cudaError_t.cudaErrorMemoryAllocation:
        raise FgvcError("The GPU is out of memory. Lower --max-batch, or free the GPU.")
    raise FgvcError(f"CUDA failed with {status.name}. Restart, and check the GPU with nvidia-smi.")


def find_gpu(number: int) -> Gpu:
    status, count = cudart.cudaGetDeviceCount()
    if status != cudart.cudaError_t.cudaSuccess:
        raise RuntimeUnavailableError(
            f"No GPU can be used: {_diagnose(status)}. Fix that, or use the cpu runtime."
        )
    if number >= count:
        raise RuntimeUnavailableError(
            f"There is no cuda:{number}: this machine shows {count} GPU(s), counted from 0."
        )
    properties = checked(cudart.cudaGetDeviceProperties(number))
    name = properties.name.decode().rstrip("\0")
    if (properties.major, properties.minor) < OLDEST_GPU:
        raise RuntimeUnavailableError(
            too_old(name, (properties.major, properties.minor), OLDEST_GPU)
        )
    return Gpu(number, name, f"sm{properties.major}{properties.minor}")


def _diagnose(status: Any) -> str:
    if status == cudart.cudaError_t.cudaErrorInsufficientDriver:
        version = cudart.cudaDriverGetVersion()[1]
        if not version:
            return "no NVIDIA driver is installed (a container needs `--gpus all`)"
        return (
            f"the NVIDIA driver supports CUDA {version // 1000} only, and r580 or later is needed"
        )
    if status == cudart.cudaError_t.cudaErrorNoDevice:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is '{visible}')"
        return f"the NVIDIA driver sees no GPU{hint}"
    return f"CUDA reports {status.name}"
