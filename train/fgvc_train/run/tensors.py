"""Named tensors in a file that holds no code."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from fgvc._support.files import write_atomically
from fgvc_train.errors import RunError


def save_tensors(
    path: Path, tensors: dict[str, Tensor], notes: dict[str, str] | None = None
) -> None:
    # The format holds neither channels-last strides nor tensors that share memory.
    plain = {
        name: tensor.detach()
        .to("cpu", memory_format=torch.contiguous_format, copy=True)
        .contiguous()
        for name, tensor in tensors.items()
    }
    write_atomically(path, safetensors.torch.save(plain, notes))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise RunError(f"{path} is damaged ({error}). Restore it, or train again.") from error
