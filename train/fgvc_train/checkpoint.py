"""All that an interrupted run needs to go on, in one file."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from fgvc_train.run import load_tensors, save_tensors

History = list[dict[str, float]]


def save_checkpoint(
    path: Path, model: nn.Module, optimizers: Mapping[str, Optimizer], history: History
) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for phase, optimizer in optimizers.items():
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{phase}/{index}/{key}": value for key, value in state.items()}
    save_tensors(path, tensors, {"history": json.dumps(history)})


def load_checkpoint(path: Path, model: nn.Module, optimizers: Mapping[str, Optimizer]) -> History:
    tensors, notes = load_tensors(path)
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
    history: History = json.loads(notes["history"])
    return history
