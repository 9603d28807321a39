"""A method's phases laid over a run's steps, each with its optimiser."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from fgvc_train.backbones import Backbone
from fgvc_train.config.recipe import Recipe
from fgvc_train.methods.base import Phase


class Step(NamedTuple):
    phase: Phase
    begins_phase: bool
    # 0 to 1, through all phases of this name
    progress: float


def plan(phases: list[Phase], steps: int) -> list[Step]:
    """Every phase gets at least one step, so the shortest run may exceed `steps`."""
    spare, total = max(0, steps - len(phases)), sum(phase.share for phase in phases)
    lengths, passed, given = [], 0.0, 0
    for phase in phases:
        passed += phase.share
        end = round(spare * passed / total)
        lengths.append(1 + end - given)
        given = end
    return list(_steps(phases, lengths))


def _steps(phases: list[Phase], lengths: list[int]) -> Iterator[Step]:
    totals: Counter[str] = Counter()
    for phase, length in zip(phases, lengths, strict=True):
        totals[phase.name] += length
    done: Counter[str] = Counter()
    for phase, length in zip(phases, lengths, strict=True):
        for step in range(length):
            yield Step(phase, step == 0, (done[phase.name] + 0.5) / totals[phase.name])
            done[phase.name] += 1


def create_optimizer(phase: Phase, recipe: Recipe) -> torch.optim.Optimizer:
    trained = nn.ModuleList(phase.modules)
    if phase.adam_lr is not None:
        return torch.optim.Adam(trained.parameters(), phase.adam_lr)
    depths = {
        weight: depth
        for module in trained.modules()
        if isinstance(module, Backbone)
        for weight, depth in module.depths().items()
    }
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for weight in trained.parameters():
        if weight not in depths:
            lr = recipe.lr * recipe.head_lr_factor
        elif depths[weight] < recipe.frozen:
            continue
        else:
            lr = recipe.lr * recipe.first_lr_factor ** (1 - depths[weight])
        # The papers' SGD decays everything; AdamW customarily spares biases and norms.
        decay = recipe.weight_decay if recipe.optimizer == "sgd" or weight.ndim > 1 else 0
        groups.setdefault((lr, decay), []).append(weight)
    settings = [
        {"params": weights, "lr": lr, "full_lr": lr, "weight_decay": decay}
        for (lr, decay), weights in groups.items()
    ]
    if recipe.optimizer == "sgd":
        # Not fused: that leaves its momentum uninitialised if loss scaling skips the first step.
        return torch.optim.SGD(settings, momentum=0.9)
    return torch.optim.AdamW(settings, fused=True)


def set_rates(optimizer: torch.optim.Optimizer, step: Step, recipe: Recipe) -> None:
    if step.phase.adam_lr is None:
        for group in optimizer.param_groups:
            group["lr"] = group["full_lr"] * recipe.lr_factor(step.progress)
