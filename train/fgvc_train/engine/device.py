"""Where training runs, and in what precision."""

import logging
import os
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from fgvc._support.machine import usable_cores
from fgvc.errors import RuntimeUnavailableError, too_old
from fgvc.runtimes.base import RuntimeOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Device:
    place: torch.device
    precision: torch.dtype

    @property
    def is_gpu(self) -> bool:
        return self.place.type == "cuda"

    @property
    def loader_workers(self) -> int:
        # On the CPU the network needs every core, and decoding is a small part of a step.
        return max(0, min(12, _own_cores() - 1)) if self.is_gpu else 0

    def seed(self, seed: int) -> None:
        """Quick enough for every step, which `torch.manual_seed` is not."""
        torch.default_generator.manual_seed(seed)
        if self.is_gpu:
            torch.cuda.manual_seed(seed)

    def autocast(self) -> AbstractContextManager[object]:
        mixed = self.precision != torch.float32
        return torch.autocast(self.place.type, self.precision if mixed else None, enabled=mixed)

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.place) if self.is_gpu else "the CPU"
        return f"{name} in {str(self.precision).removeprefix('torch.')}"


def choose_device(name: str = "auto") -> Device:
    options = RuntimeOptions(device=name)
    if len(options.per_device()) > 1 or (":" in name and _processes_here() > 1):
        raise RuntimeUnavailableError(
            "For several GPUs, leave out --device and start one process for each: `torchrun "
            "--nproc-per-node gpu -m fgvc_train ...`. CUDA_VISIBLE_DEVICES chooses among them."
        )
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return _cpu()
    index = options.gpu_index + int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        cause = (
            f"torch {torch.__version__} was built without CUDA; install a CUDA build"
            if torch.version.cuda is None
            else f"torch sees {torch.cuda.device_count()} GPU(s); check the driver with nvidia-smi"
        )
        raise RuntimeUnavailableError(f"cuda:{index} cannot be used: {cause}, or use --device cpu.")
    if obstacle := _too_old(index):
        # Under torchrun, the other processes may have newer GPUs.
        if name != "auto" or "LOCAL_RANK" in os.environ:
            raise RuntimeUnavailableError(obstacle)
        logger.warning("The CPU will be used instead of the GPU. %s", obstacle)
        return _cpu()
    torch.cuda.set_device(index)
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return Device(torch.device("cuda", index), torch.bfloat16 if native else torch.half)


def _cpu() -> Device:
    torch.set_num_threads(min(torch.get_num_threads(), _own_cores()))
    # Without these instructions bfloat16 is emulated, and slower than FP32.
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return Device(torch.device("cpu"), torch.bfloat16 if native else torch.float32)


def _too_old(index: int) -> str | None:
    """By the kernels in this build of torch: those for CUDA 13 start at 7.5, others earlier."""
    built = re.findall(r"(?:sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    oldest = min(((int(major), int(minor)) for major, minor in built), default=(0, 0))
    capability = torch.cuda.get_device_capability(index)
    if capability >= oldest:
        return None
    return too_old(torch.cuda.get_device_name(index), capability, oldest)


def _processes_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _own_cores() -> int:
    return max(1, usable_cores() // _processes_here())
