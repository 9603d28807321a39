"""Where training runs, and in what precision."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from fgvc.errors import RuntimeUnavailableError
from fgvc.machine import usable_cores
from fgvc.runtimes.base import RuntimeOptions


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
        return min(12, usable_cores() - 1) if self.is_gpu else 0

    def autocast(self) -> AbstractContextManager[object]:
        mixed = self.precision != torch.float32
        return torch.autocast(self.place.type, self.precision if mixed else None, enabled=mixed)

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.place) if self.is_gpu else "the CPU"
        return f"{name} in {str(self.precision).removeprefix('torch.')}"


def choose_device(name: str = "auto") -> Device:
    options = RuntimeOptions(device=name)
    if len(options.per_device()) > 1:
        raise RuntimeUnavailableError(f"Training runs on one GPU, not on {name}. Name one.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
        # Without these instructions bfloat16 is emulated, and slower than FP32.
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return Device(torch.device("cpu"), torch.bfloat16 if native else torch.float32)
    if options.gpu_index >= torch.cuda.device_count():
        cause = (
            f"torch {torch.__version__} was built without CUDA; install a CUDA build"
            if torch.version.cuda is None
            else f"torch sees {torch.cuda.device_count()} GPU(s); check the driver with nvidia-smi"
        )
        raise RuntimeUnavailableError(f"{name} cannot be used: {cause}, or use --device cpu.")
    torch.cuda.set_device(options.gpu_index)
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return Device(torch.device("cuda", options.gpu_index), torch.bfloat16 if native else torch.half)
