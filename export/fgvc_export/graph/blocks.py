"""A ViT's and a ConvNeXt's layers, rewritten with the same results in fewer operators.

As timm writes them, they export with arithmetic on shapes between their steps, which keeps engines
from fusing those steps. `fgvc.runtimes.gpu.fusion` looks for exactly the form that is written here.
"""

import torch
from timm.layers import GlobalResponseNormMlp, LayerScale, Mlp, PatchEmbed
from timm.models.convnext import ConvNeXtBlock
from timm.models.vision_transformer import Attention, Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F


class PlainAttention(nn.Module):
    """Self-attention whose scale lies in the weights of its queries."""

    scale = 1.0

    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.qkv, self.proj, self.num_heads = attention.qkv, attention.proj, attention.num_heads
        if self.qkv.bias is None:
            self.qkv.bias = nn.Parameter(torch.zeros(self.qkv.out_features), requires_grad=False)
        factors = torch.ones(self.qkv.out_features)
        factors[: len(factors) // 3] = attention.scale
        _scale_outputs(self.qkv, factors)

    def forward(self, tokens: Tensor, **_: object) -> Tensor:
        count, width = tokens.shape[1], self.proj.in_features
        query, key, value = (
            part.reshape(-1, count, self.num_heads, width // self.num_heads)
            for part in self.qkv(tokens).split(width, 2)
        )
        weights = (query.transpose(1, 2) @ key.permute(0, 2, 3, 1)).softmax(3)
        mixed = (weights @ value.transpose(1, 2)).transpose(1, 2)
        result: Tensor = self.proj(mixed.reshape(-1, count, width))
        return result


class PatchTokens(nn.Module):
    """Images -> the first block's tokens, by one matrix product and one sum.

    Convolution kernels are slow for three channels under a large window.
    """

    def __init__(self, network: VisionTransformer) -> None:
        super().__init__()
        convolution = network.patch_embed.proj
        self.side, self.patch = network.patch_embed.grid_size[0], convolution.kernel_size[0]
        self.prefix = network.num_prefix_tokens
        weight = convolution.weight.permute(2, 3, 1, 0).flatten(0, 2)
        self.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
        # The bias, the positions and the class token are what a blank image gives.
        blank = torch.zeros(1, 3, *network.patch_embed.img_size)
        offsets = network._pos_embed(network.patch_embed(blank))
        self.offsets = nn.Parameter(offsets.contiguous(), requires_grad=False)

    def forward(self, images: Tensor) -> Tensor:
        side, patch = self.side, self.patch
        rows = images.permute(0, 2, 3, 1).reshape(-1, side, patch, side, 3 * patch)
        patches = rows.transpose(2, 3).reshape(-1, side**2, 3 * patch**2)
        return F.pad(patches @ self.weight, (0, 0, self.prefix, 0)) + self.offsets


@torch.no_grad()
def simplify_blocks(module: nn.Module) -> None:
    """In place. Exact types only, since a subclass may compute something else."""
    for part in list(module.modules()):
        if type(part) is Block:
            _simplify_block(part)
        elif type(part) is VisionTransformer and _has_plain_patches(part):
            part.patch_embed = PatchTokens(part)
            part.cls_token = part.reg_token = part.pos_embed = None
        elif type(part) is ConvNeXtBlock and part.gamma is not None and _ends_in_fc2(part.mlp):
            _scale_outputs(part.mlp.fc2, part.gamma)
            part.gamma = None


def _simplify_block(block: nn.Module) -> None:
    attention, mlp = block.attn, block.mlp
    if type(attention) is Attention and _is_plain(attention):
        block.attn = PlainAttention(attention)
        if type(block.ls1) is LayerScale:
            _scale_outputs(attention.proj, block.ls1.gamma)
            block.ls1 = nn.Identity()
    if type(block.ls2) is LayerScale and _ends_in_fc2(mlp):
        _scale_outputs(mlp.get_submodule("fc2"), block.ls2.gamma)  # type: ignore[union-attr]
        block.ls2 = nn.Identity()


def _is_plain(attention: Attention) -> bool:
    """No norm of its queries or keys, and no gate."""
    weighted = {name for name, part in attention.named_children() if list(part.parameters())}
    norms = attention.q_norm, attention.k_norm, attention.norm
    return weighted == {"qkv", "proj"} and all(type(norm) is nn.Identity for norm in norms)


def _has_plain_patches(network: VisionTransformer) -> bool:
    embed = network.patch_embed
    return type(embed) is PatchEmbed and type(embed.norm) is nn.Identity


def _ends_in_fc2(mlp: object) -> bool:
    return type(mlp) in (Mlp, GlobalResponseNormMlp)


def _scale_outputs(layer: nn.Module, factors: Tensor) -> None:
    for weight in layer.parameters():
        weight.mul_(factors.reshape(-1, *[1] * (weight.ndim - 1)))
