"""A method's deploy module, made into the module that is traced."""

from copy import deepcopy

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from fgvc_export.graph.blocks import simplify_blocks
from fgvc_train.backbones import Backbone


class FromPixels(nn.Module):
    """Takes uint8 [N,S,S,3], so that a GPU is sent a quarter of the bytes."""

    def __init__(self, normalise: nn.Module, network: nn.Module) -> None:
        super().__init__()
        self.normalise = normalise
        self.network = network

    def forward(self, *pixels: Tensor) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = self.network(*map(self.normalise, pixels))
        return outputs


def in_fp32(module: FromPixels, example: tuple[Tensor, ...]) -> FromPixels:
    """A copy with its batch norms and scales folded. In FP16 a small one would round to zero."""
    module = deepcopy(module).eval().requires_grad_(False)
    simplify_blocks(module)
    for parent, convolution, norm in _convolutions_into_norms(module, example):
        old_norm = parent.get_submodule(norm)
        setattr(parent, convolution, fuse_conv_bn_eval(getattr(parent, convolution), old_norm))  # type: ignore[arg-type]
        setattr(parent, norm, old_norm.act if type(old_norm) is BatchNormAct2d else nn.Identity())
    return module


def in_fp16(fp32: nn.Module) -> nn.Module:
    """A copy whose backbones, where nearly all the arithmetic is, compute in FP16."""
    module = deepcopy(fp32)
    for backbone in reducible_backbones(module):
        backbone.half()
    return module


def reducible_backbones(module: nn.Module) -> list[Backbone]:
    return [part for part in module.modules() if isinstance(part, Backbone) and not part.keep_fp32]


def _convolutions_into_norms(
    module: nn.Module, example: tuple[Tensor, ...]
) -> list[tuple[nn.Module, str, str]]:
    """Sibling layers where, in a real pass, a batch norm reads what a convolution just wrote."""
    pairs: dict[tuple[nn.Module, str, str], None] = {}
    latest: tuple[nn.Module, str, Tensor] | None = None

    def watch(parent: nn.Module, name: str, layer: nn.Module) -> torch.utils.hooks.RemovableHandle:
        def note(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            nonlocal latest
            if isinstance(layer, nn.Conv2d):
                latest = parent, name, output
            elif latest and latest[0] is parent and latest[2] is inputs[0]:
                pairs[parent, latest[1], name] = None

        return layer.register_forward_hook(note)

    # Exact types: a subclass may standardise its weights, which would undo the folding.
    hooks = [
        watch(parent, name, layer)
        for parent in module.modules()
        for name, layer in parent.named_children()
        if type(layer) in (nn.Conv2d, nn.BatchNorm2d, BatchNormAct2d)
    ]
    module(*example)
    for hook in hooks:
        hook.remove()
    return list(pairs)
