"""ResNets, ConvNeXts and other networks that are a chain of convolutional blocks."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

import torch
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from fgvc_train.backbones.base import (
    EARLY,
    LAST,
    MIDDLE,
    Backbone,
    Features,
    MapShape,
    Residual,
    StageEnd,
    run_layers,
)
from fgvc_train.errors import SettingsError

# A block's layers up to where it adds its shortcut, and the activation after that.
_RESIDUAL_BLOCKS: dict[type, tuple[str, str]] = {
    BasicBlock: ("conv1 bn1 drop_block act1 aa conv2 bn2 se drop_path", "act2"),
    Bottleneck: ("conv1 bn1 act1 conv2 bn2 drop_block act2 aa conv3 bn3 se drop_path", "act3"),
}


class ConvolutionalBackbone(Backbone):
    """A network that is a chain of blocks, cut before the last one that shrinks the map."""

    @torch.no_grad()
    def __init__(self, network: Any, size: int) -> None:
        super().__init__(network.eval(), size)
        probe = torch.randn(1, 3, size, size).to(next(network.parameters()))
        target = network.forward_features(probe)
        self._layer_names: list[str] = []
        maps, arrived = [probe], False
        for name in _chain(network):
            result = network.get_submodule(name)(maps[-1])
            # Go on while it holds: a new residual block is the identity until it is trained.
            if arrived and not torch.equal(result, target):
                break
            self._layer_names.append(name)
            maps.append(result)
            arrived = torch.equal(result, target)
        if not arrived:
            raise ValueError("its layers do not run in a simple sequence")
        if target.ndim != 4 or target.shape[1] != network.num_features:
            raise ValueError("its features are not a [B,C,h,w] map")
        sides = [map_.shape[-1] for map_ in maps]
        middle = max(i for i, side in enumerate(sides) if side > sides[-1])
        early = max((i for i, side in enumerate(sides) if side > sides[middle]), default=middle)
        self._cuts = {EARLY: early, MIDDLE: middle, LAST: len(self._layer_names)}
        self.stage_widths = {stage: maps[cut].shape[1] for stage, cut in self._cuts.items()}
        self.middle_shape = MapShape(*maps[middle].shape[1:3])
        self.last_shape = MapShape(*target.shape[1:3])

    @property
    def front_layers(self) -> list[nn.Module]:
        return self._layers[: self._cuts[MIDDLE]]

    @property
    def back_layers(self) -> list[nn.Module]:
        return self._layers[self._cuts[MIDDLE] :]

    @property
    def _layers(self) -> list[nn.Module]:
        return [self.network.get_submodule(name) for name in self._layer_names]

    def stage_ends(self, images: Tensor) -> tuple[StageEnd, StageEnd]:
        middle = _stage_end(self.front_layers, images.to(self.dtype))
        return middle, _stage_end(self.back_layers, middle.output.map)

    def resized(self, size: int) -> Backbone:
        try:
            return ConvolutionalBackbone(deepcopy(self.network), size)
        except RuntimeError as error:
            raise SettingsError(
                f"This backbone cannot run at {size} px, as it must here. Use a larger --size."
            ) from error

    def pool(self, last: Features) -> Tensor:
        pooled = last.map.mean((2, 3), keepdim=True)
        # ConvNeXt normalises after pooling.
        norm = getattr(getattr(self.network, "head", None), "norm", None)
        return (pooled if norm is None else norm(pooled.to(self.dtype)).float()).flatten(1)

    def _front(self, images: Tensor, stage: int = MIDDLE) -> Features:
        return Features(run_layers(self._layers[: self._cuts[stage]], images))

    def _back(self, features: Features, stage: int = MIDDLE) -> Features:
        return Features(run_layers(self._layers[self._cuts[stage] :], features.map))


def _chain(network: nn.Module) -> Iterable[str]:
    """The names of a network's parts in order, with each stage opened into its blocks."""
    for name, child in network.named_children():
        if type(child) is nn.Sequential:
            yield from (f"{name}.{block}" for block, _ in child.named_children())
        else:
            yield name


def _stage_end(layers: Sequence[Any], values: Tensor) -> StageEnd:
    # Exact types: a subclass may order its layers differently.
    if not layers or type(layers[-1]) not in _RESIDUAL_BLOCKS:
        return StageEnd(Features(run_layers(layers, values)))
    *earlier, block = layers
    values = run_layers(earlier, values)
    branch_names, activation_name = _RESIDUAL_BLOCKS[type(block)]
    branch_layers = (getattr(block, name) for name in branch_names.split())
    branch = run_layers((layer for layer in branch_layers if layer is not None), values)
    shortcut = values if block.downsample is None else block.downsample(values)
    activation = getattr(block, activation_name)
    # The block itself adds in place, which would overwrite the branch.
    output = Features(activation(branch + shortcut))
    return StageEnd(output, Residual(branch, shortcut, activation))
