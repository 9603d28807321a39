"""One view of any timm backbone: a middle map, a last map and a pooled vector."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from fgvc_train.errors import SettingsError

PRETRAINED = "pretrained"
RANDOM = "none"


class Features(NamedTuple):
    """A map [B,C,h,w], and a ViT's class and register tokens [B,T,C], which travel with it."""

    map: Tensor
    prefix: Tensor | None = None

    def to(self, dtype: torch.dtype) -> "Features":
        return Features(self.map.to(dtype), None if self.prefix is None else self.prefix.to(dtype))


class MapShape(NamedTuple):
    channels: int
    side: int


class Backbone(nn.Module, ABC):
    """Takes normalised images [B,3,S,S].

    Everything enters and leaves in FP32, whatever the layers compute in. So an FP16 export
    converts the backbones alone, and a method's boxes, norms and heads stay exact.
    """

    # Set by a method whose later steps cannot bear this backbone's rounding.
    keep_fp32 = False
    middle_shape: MapShape
    last_shape: MapShape

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network: Any = network

    @property
    def width(self) -> int:
        """Of the pooled vector."""
        return self.last_shape.channels

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def forward(self, images: Tensor) -> Features:
        """The last map."""
        return self._back(self._front(images.to(self.dtype))).to(torch.float32)

    def middle(self, images: Tensor) -> Features:
        """The map about three quarters of the way through: a ResNet's `layer3`."""
        return self._front(images.to(self.dtype)).to(torch.float32)

    def last(self, middle: Features) -> Features:
        return self._back(middle.to(self.dtype)).to(torch.float32)

    @abstractmethod
    def pool(self, last: Features) -> Tensor:
        """[B,width], pooled the way the backbone was pretrained."""

    @abstractmethod
    def _front(self, images: Tensor) -> Features: ...

    @abstractmethod
    def _back(self, middle: Features) -> Features: ...


class ConvolutionalBackbone(Backbone):
    """A network that is a chain of blocks, cut before the last one that shrinks the map."""

    def __init__(self, network: Any, probe: Tensor) -> None:
        super().__init__(network)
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
            raise ValueError("its layers do not form a chain")
        if target.ndim != 4 or target.shape[1] != network.num_features:
            raise ValueError("its features are not a [B,C,h,w] map")
        self._cut = max(i for i, map_ in enumerate(maps) if map_.shape[-1] > target.shape[-1])
        self.middle_shape = MapShape(*maps[self._cut].shape[1:3])
        self.last_shape = MapShape(*target.shape[1:3])

    @property
    def front_layers(self) -> list[nn.Module]:
        return [self.network.get_submodule(name) for name in self._layer_names[: self._cut]]

    @property
    def back_layers(self) -> list[nn.Module]:
        return [self.network.get_submodule(name) for name in self._layer_names[self._cut :]]

    def pool(self, last: Features) -> Tensor:
        pooled = last.map.mean((2, 3), keepdim=True)
        # ConvNeXt normalises after pooling.
        norm = getattr(getattr(self.network, "head", None), "norm", None)
        return (pooled if norm is None else norm(pooled.to(self.dtype)).float()).flatten(1)

    def _front(self, images: Tensor) -> Features:
        return Features(_through(self.front_layers, images))

    def _back(self, middle: Features) -> Features:
        return Features(_through(self.back_layers, middle.map))


class TransformerBackbone(Backbone):
    """A ViT. Its patch tokens are its map."""

    def __init__(self, network: VisionTransformer, size: int) -> None:
        super().__init__(network)
        patch = network.patch_embed.patch_size[0]
        if size % patch:
            raise SettingsError(
                f"This ViT cuts images into patches of {patch} px, which do not fill {size} px. "
                f"Use --size {max(1, round(size / patch)) * patch}."
            )
        self._cut = len(network.blocks) * 3 // 4
        self.middle_shape = self.last_shape = MapShape(network.embed_dim, size // patch)

    def pool(self, last: Features) -> Tensor:
        tokens = self._tokens(last.to(self.dtype))
        pooled: Tensor = self.network.forward_head(tokens, pre_logits=True)
        return pooled.float()

    def _front(self, images: Tensor) -> Features:
        network = self.network
        stem = [network.patch_embed, network._pos_embed, network.norm_pre]
        return self._features(_through([*stem, *list(network.blocks)[: self._cut]], images))

    def _back(self, middle: Features) -> Features:
        layers = [*list(self.network.blocks)[self._cut :], self.network.norm]
        return self._features(_through(layers, self._tokens(middle)))

    def _features(self, tokens: Tensor) -> Features:
        count, side = self.network.num_prefix_tokens, self.last_shape.side
        map_ = tokens[:, count:].unflatten(1, (side, side)).permute(0, 3, 1, 2)
        return Features(map_, tokens[:, :count] if count else None)

    def _tokens(self, features: Features) -> Tensor:
        patches = features.map.flatten(2).transpose(1, 2)
        return patches if features.prefix is None else torch.cat([features.prefix, patches], 1)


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


def create_backbone(name: str, size: int, weights: str = RANDOM) -> Backbone:
    """`weights` is `PRETRAINED` (from the Hugging Face Hub), `RANDOM`, or a file of timm's."""
    if not timm.is_model(name):
        near = get_close_matches(name, timm.list_models(), n=3) or ["resnet50.tv_in1k"]
        raise SettingsError(f"timm has no backbone '{name}'. Did you mean {' or '.join(near)}?")
    network = _create_network(name, weights).eval()
    if isinstance(network, VisionTransformer):
        backbone = TransformerBackbone(network, size)
        network.set_input_size(img_size=(size, size))
        return backbone
    try:
        with torch.no_grad():
            return ConvolutionalBackbone(network, torch.randn(1, 3, size, size))
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        raise SettingsError(
            f"'{name}' cannot be a backbone at {size} px: {error}. Use a convolutional network, "
            "such as a ResNet, ConvNeXt or EfficientNet, or a plain ViT."
        ) from error


def _create_network(name: str, weights: str) -> nn.Module:
    from_file = weights not in (PRETRAINED, RANDOM)
    if from_file and not Path(weights).is_file():
        raise SettingsError(f"The weights {weights} do not exist. Name a file, or none.")
    try:
        return timm.create_model(
            name,
            pretrained=weights != RANDOM,
            pretrained_cfg_overlay={"file": weights} if from_file else None,
            num_classes=0,
        )
    except Exception as error:  # The hub's client and the unpickler raise many unrelated types.
        raise SettingsError(
            f"The backbone '{name}' cannot be loaded with the weights '{weights}': {error}\n"
            "Check the name and the connection to huggingface.co, or pass --weights FILE with "
            "timm's weights for this backbone."
        ) from error


def _chain(network: nn.Module) -> Iterable[str]:
    """The names of a network's parts in order, with each stage opened into its blocks."""
    for name, child in network.named_children():
        if type(child) is nn.Sequential:
            yield from (f"{name}.{block}" for block, _ in child.named_children())
        else:
            yield name


def _through(layers: Iterable[Any], values: Tensor) -> Tensor:
    for layer in layers:
        values = layer(values)
    return values
