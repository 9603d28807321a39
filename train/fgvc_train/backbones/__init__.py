"""One view of any timm backbone: a middle map, a last map and a pooled vector."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from difflib import get_close_matches
from math import ceil
from typing import Any, NamedTuple

import timm
import torch
from timm.models import group_parameters
from timm.models.resnet import BasicBlock, Bottleneck
from timm.models.vision_transformer import Attention, Block, VisionTransformer
from torch import Tensor, nn

from fgvc_train.backbones.weights import RANDOM, create_network
from fgvc_train.errors import SettingsError

# Stages are numbered like a ResNet's layers. A ViT's are the quarters of its blocks.
EARLY, MIDDLE, LAST = 2, 3, 4

# A block's layers up to where it adds its shortcut, and the activation after that.
_RESIDUAL_BLOCKS: dict[type, tuple[str, str]] = {
    BasicBlock: ("conv1 bn1 drop_block act1 aa conv2 bn2 se drop_path", "act2"),
    Bottleneck: ("conv1 bn1 act1 conv2 bn2 drop_block act2 aa conv3 bn3 se drop_path", "act3"),
}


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
    def halved(self) -> "Backbone":
        """A copy of the network, for images of about half the side."""

    @abstractmethod
    def pool(self, last: Features) -> Tensor:
        """[B,width], pooled the way the backbone was pretrained."""

    @abstractmethod
    def _front(self, images: Tensor, stage: int = MIDDLE) -> Features: ...

    @abstractmethod
    def _back(self, features: Features, stage: int = MIDDLE) -> Features: ...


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
            raise ValueError("its layers do not form a chain")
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

    def halved(self) -> Backbone:
        try:
            return ConvolutionalBackbone(deepcopy(self.network), self.size // 2)
        except RuntimeError as error:
            raise SettingsError(
                f"This backbone cannot run at half of {self.size} px. Use a larger --size."
            ) from error

    def pool(self, last: Features) -> Tensor:
        pooled = last.map.mean((2, 3), keepdim=True)
        # ConvNeXt normalises after pooling.
        norm = getattr(getattr(self.network, "head", None), "norm", None)
        return (pooled if norm is None else norm(pooled.to(self.dtype)).float()).flatten(1)

    def _front(self, images: Tensor, stage: int = MIDDLE) -> Features:
        return Features(_through(self._layers[: self._cuts[stage]], images))

    def _back(self, features: Features, stage: int = MIDDLE) -> Features:
        return Features(_through(self._layers[self._cuts[stage] :], features.map))


class TransformerBackbone(Backbone):
    """A ViT. Its patch tokens are its map."""

    def __init__(self, network: VisionTransformer, size: int) -> None:
        super().__init__(network, size)
        patch = network.patch_embed.patch_size[0]
        if size % patch:
            raise SettingsError(
                f"This ViT cuts images into patches of {patch} px, which do not fill {size} px. "
                f"Use --size {max(1, round(size / patch)) * patch}."
            )
        network.set_input_size(img_size=(size, size))
        self._cuts = {stage: len(network.blocks) * stage // LAST for stage in (EARLY, MIDDLE, LAST)}
        self.stage_widths = dict.fromkeys(self._cuts, network.embed_dim)
        last = network.blocks[-1]
        self._reads_class_token = (
            network.global_pool == "token"
            and type(last) is Block
            and type(last.attn) is Attention
            and isinstance(last.attn.k_norm, nn.Identity)
        )
        self.middle_shape = self.last_shape = MapShape(network.embed_dim, size // patch)

    def halved(self) -> Backbone:
        patches = self.last_shape.side
        return TransformerBackbone(deepcopy(self.network), self.size // patches * ceil(patches / 2))

    def pool(self, last: Features) -> Tensor:
        tokens = self._tokens(last.to(self.dtype))
        pooled: Tensor = self.network.forward_head(tokens, pre_logits=True)
        return pooled.float()

    def _front(self, images: Tensor, stage: int = MIDDLE) -> Features:
        network = self.network
        stem = [network.patch_embed, network._pos_embed, network.norm_pre]
        blocks = list(network.blocks)[: self._cuts[stage]]
        return self._features(_through([*stem, *blocks], images))

    def _back(self, features: Features, stage: int = MIDDLE) -> Features:
        blocks, tokens = list(self.network.blocks)[self._cuts[stage] :], self._tokens(features)
        tokens = _through(blocks[:-1], tokens)
        last = self._features(_through([*blocks[-1:], self.network.norm], tokens))
        if self.training or not blocks or not self._reads_class_token:
            return last
        return last._replace(attention=self._class_attention(blocks[-1], tokens))

    def _class_attention(self, block: Any, tokens: Tensor) -> Tensor:
        """The mean over heads. As q . (W x) = (W'q) . x, no patch's key is computed again."""
        tokens, qkv, heads = block.norm1(tokens), block.attn.qkv, block.attn.num_heads
        width = qkv.out_features // 3
        bias = None if qkv.bias is None else qkv.bias[:width]
        query = nn.functional.linear(tokens[:, 0], qkv.weight[:width], bias) * block.attn.scale
        keys = qkv.weight[width : 2 * width].unflatten(0, (heads, -1))  # [H,d,D]
        probes = (query.unflatten(1, (heads, -1)).unsqueeze(2) @ keys).squeeze(2)  # [B,H,D]
        shares = (probes @ tokens.transpose(1, 2)).float().softmax(2).mean(1)
        side = self.last_shape.side
        return torch.unflatten(shares[:, self.network.num_prefix_tokens :], 1, (side, side))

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
    network = create_network(name, weights).eval()
    if isinstance(network, VisionTransformer):
        return TransformerBackbone(network, size)
    try:
        return ConvolutionalBackbone(network, size)
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        raise SettingsError(
            f"'{name}' cannot be a backbone at {size} px: {error}. Use a convolutional network, "
            "such as a ResNet, ConvNeXt or EfficientNet, or a plain ViT."
        ) from error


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
        return StageEnd(Features(_through(layers, values)))
    *earlier, block = layers
    values = _through(earlier, values)
    branch_names, activation_name = _RESIDUAL_BLOCKS[type(block)]
    branch_layers = (getattr(block, name) for name in branch_names.split())
    branch = _through((layer for layer in branch_layers if layer is not None), values)
    shortcut = values if block.downsample is None else block.downsample(values)
    activation = getattr(block, activation_name)
    # The block itself adds in place, which would overwrite the branch.
    output = Features(activation(branch + shortcut))
    return StageEnd(output, Residual(branch, shortcut, activation))


def _through(layers: Iterable[Any], values: Tensor) -> Tensor:
    for layer in layers:
        values = layer(values)
    return values
