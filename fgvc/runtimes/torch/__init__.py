"""PyTorch as an engine for a bundle's ONNX files, so that nothing has to be unpickled."""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

from fgvc.errors import RuntimeUnavailableError
from fgvc.runtimes.base import Runtime, RuntimeOptions


def runtime_for(options: RuntimeOptions) -> type[Runtime]:
    if options.device == "cpu":
        from fgvc.runtimes.torch.cpu import TorchCpuRuntime

        return TorchCpuRuntime
    from fgvc.runtimes.gpu.device import find_gpu

    find_gpu(options.gpu_index)  # First, since importing torch takes seconds.
    if options.compile:
        _choose_kernel_cache()
    import torch

    from fgvc.runtimes.torch.gpu import TorchGpuRuntime

    if not torch.cuda.is_available():
        raise RuntimeUnavailableError(
            f"torch {torch.__version__} cannot use this machine's GPU. Install a CUDA build of "
            "torch, or use the cuda runtime."
        )
    return TorchGpuRuntime


def _choose_kernel_cache() -> None:
    """Torch runs the code in that folder, and its own choice lies where any user may write."""
    variable = "TORCHINDUCTOR_CACHE_DIR"
    with suppress(OSError, RuntimeError):  # A service may have no home.
        if variable not in os.environ:
            (folder := Path.home() / ".cache" / "fgvc-kernels").mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                os.environ[variable] = str(folder)
    if variable not in os.environ:
        os.environ[variable] = mkdtemp(prefix="fgvc-kernels-")
