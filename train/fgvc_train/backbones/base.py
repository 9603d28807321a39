"""The interface of every backbone: a middle feature map, a last one and a pooled vector."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from timm.models import group_parameters
from torch import Tensor, nn

# Stages are numbered like a ResNet's layers. A ViT's are the quarters of its blocks.
EARLY, MIDDLE, LAST = 2, 3, 4


class Features(NamedTuple):
    """A map [B,C,h,w], and a ViT's class and register tokens [B,T,C], which travel with it."""

    map: Tensor
    prefix: Tensor | None = None
    # [B,h,w], in FP32: how much a ViT's class token took from each patch in the last block.
    attention: Tensor | None = None

    def to(self, dtype: torch.dtype) -> "Features":
        prefix = None if self.prefix is None else self.prefix.to(dtype)
        return Features(self.map.to(dtype), prefix, self.attention)

    def scaled(self, factors: Tensor) -> "Features":
        """Each channel times its factor, [B,C], in the map's own precision."""
        factors = factors.to(self.map.dtype)
        prefix = None if self.prefix is None else self.prefix * factors[:, None]
        return Features(self.map * factors[:, :, None, None], prefix, self.attention)


class Residual(NamedTuple):
    """A ResNet block before its sum. Its output is `activation(branch + shortcut)`."""

    branch: Tensor
    shortcut: Tensor
    activation: Callable[[Tensor], Tensor]


class StageEnd(NamedTuple):
    """A stage's output, and its last block if that is a ResNet's."""

    output: Features
    residual: Residual | None = None


class MapShape(NamedTuple):
    channels: int
    side: int


class Backbone(nn.Module, ABC):
    """Takes normalised images [B,3,S,S].

    Everything enters and leaves in FP32, whatever the layers compute in. So an FP16 export
    converts the backbones alone, and a method's boxes, norms and heads stay exact.
    `up_to` and `stage_ends` are the exceptions, for methods that work on whole maps in the
    middle of the network: converting those there and back would cost more than the work.
    """

    # Set by a method whose later steps cannot bear this backbone's rounding: any, or INT8's.
    keep_fp32 = False
    quantisable = True
    # Whether its `Features` have an `attention` in eval mode.
    has_class_attention = False
    middle_shape: MapShape
    last_shape: MapShape
    # Stage -> the channels of its output.
    stage_widths: dict[int, int]

    def __init__(self, network: nn.Module, size: int) -> None:
        super().__init__()
        self.network: Any = network
        self.size = size

    @property
    def width(self) -> int:
        """Of the pooled vector."""
        return self.last_shape.channels

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def depths(self) -> dict[nn.Parameter, float]:
        """How deep each weight lies: 0 in the first layer, and nearly 1 in the last."""
        matcher = self.network.group_matcher(coarse=False)
        layers = group_parameters(self.network, matcher).values()
        return {
            self.network.get_parameter(name): depth / len(layers)
            for depth, names in enumerate(layers)
            for name in names
        }

    def forward(self, images: Tensor) -> Features:
        """The last map."""
        return self._back(self._front(images.to(self.dtype))).to(torch.float32)

    def up_to(self, stage: int, images: Tensor) -> Features:
        """A stage's output, in the precision that the layers compute in."""
        return self._front(images.to(self.dtype), stage)

    def onward(self, stage: int, features: Features) -> Features:
        """From a stage's output to the last map."""
        return self._back(features.to(self.dtype), stage).to(torch.float32)

    def stage_ends(self, images: Tensor) -> tuple[StageEnd, StageEnd]:
        """At the middle and the last map, in the precision that the layers compute in."""
        middle = self.up_to(MIDDLE, images)
        return StageEnd(middle), StageEnd(self._back(middle))

    @abstractmethod
    def resized(self, size: int) -> "Backbone":
        """A copy of the network, for images of this side, or the next larger that it takes."""

    @abstractmethod
    def pool(self, last: Features) -> Tensor:
        """[B,width], pooled the way the backbone was pretrained."""

    @abstractmethod
    def _front(self, images: Tensor, stage: int = MIDDLE) -> Features: ...

    @abstractmethod
    def _back(self, features: Features, stage: int = MIDDLE) -> Features: ...


class Normalise(nn.Module):
    """uint8 [B,S,S,3] -> what the backbone was pretrained on, [B,3,S,S] in channels-last memory."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        for name in "mean", "std":
            values = torch.tensor(backbone.network.pretrained_cfg[name], dtype=torch.float32)
            self.register_buffer(name, 255 * values.view(1, 3, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        # TensorRT accepts uint8 only as the input of a cast.
        return (pixels.float().permute(0, 3, 1, 2) - self.mean) / self.std


def run_layers(layers: Iterable[Any], values: Tensor) -> Tensor:
    for layer in layers:
        values = layer(values)
    return values
