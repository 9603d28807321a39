"""PyTorch as an engine for a bundle's ONNX files, so that nothing has to be unpickled."""

import os
from pathlib import Path

from fgvc.errors import RuntimeUnavailableError
from fgvc.runtimes.base import Runtime, RuntimeOptions


def runtime_for(options: RuntimeOptions) -> type[Runtime]:
    if options.device == "cpu":
        from fgvc.runtimes.torch.cpu import TorchCpuRuntime

        return TorchCpuRuntime
    from fgvc.runtimes.gpu import find_gpu

    find_gpu(options.gpu_index)  # First, since importing torch takes seconds.
    if options.compile:
        # Torch runs the code in this folder, and its own choice lies where any user may write.
        kernels = os.path.expanduser(Path("~", ".cache", "fgvc-kernels"))  # noqa: PTH111
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", kernels)
    import torch

    from fgvc.runtimes.torch.gpu import TorchGpuRuntime

    if not torch.cuda.is_available():
        raise RuntimeUnavailableError(
            f"torch {torch.__version__} cannot use this machine's GPU. Install a CUDA build of "
            "torch, or use the cuda runtime."
        )
    return TorchGpuRuntime
