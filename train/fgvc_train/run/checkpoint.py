"""All that an interrupted run needs to go on, in one file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.optim import Optimizer

from fgvc_train.run.tensors import load_tensors, save_tensors

History = list[dict[str, float]]


class Progress(BaseModel):
    # The steps done. Format 1 was written only between epochs, and lacks it.
    step: int = 0
    history: History = []
    # Over the steps of the unfinished epoch: each term's sum and count, and photos and seconds.
    sums: dict[str, tuple[float, float]] = {}
    loss_scale: dict[str, Any] = {}


Checkpoint = tuple[dict[str, Tensor], Progress]


def save_checkpoint(
    path: Path, model: nn.Module, optimizers: Mapping[str, Optimizer], progress: Progress
) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for phase, optimizer in optimizers.items():
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{phase}/{index}/{key}": value for key, value in state.items()}
    save_tensors(path, tensors, {name: json.dumps(value) for name, value in progress})


def read_checkpoint(path: Path) -> Checkpoint | None:
    if not path.is_file():
        return None
    tensors, notes = load_tensors(path)
    return tensors, Progress(**{name: json.loads(value) for name, value in notes.items()})


def restore(
    tensors: dict[str, Tensor], model: nn.Module, optimizers: Mapping[str, Optimizer]
) -> None:
    weights = {name[6:]: tensor for name, tensor in tensors.items() if name.startswith("model/")}
    model.load_state_dict(weights)
    for name, tensor in tensors.items():
        if name.startswith("optimizer/"):
            _, phase, index, key = name.split("/")
            optimizer = optimizers[phase]
            weight = [w for group in optimizer.param_groups for w in group["params"]][int(index)]
            if key != "step":
                # Fused optimisers need each state in its weight's memory layout.
                tensor = torch.empty_like(weight).copy_(tensor)
            elif optimizer.defaults["fused"]:
                tensor = tensor.to(weight.device)
            optimizer.state[weight][key] = tensor
