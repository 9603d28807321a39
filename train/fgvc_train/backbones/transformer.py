"""Plain vision transformers."""

from copy import deepcopy
from math import ceil
from typing import Any

import torch
from timm.models.vision_transformer import Attention, Block, VisionTransformer
from torch import Tensor, nn

from fgvc_train.backbones.base import EARLY, LAST, MIDDLE, Backbone, Features, MapShape, run_layers
from fgvc_train.errors import SettingsError


class TransformerBackbone(Backbone):
    """A ViT. Its patch tokens are its map."""

    def __init__(self, network: VisionTransformer, size: int) -> None:
        super().__init__(network, size)
        patch = network.patch_embed.patch_size[0]
        if size % patch:
            raise SettingsError(
                f"This ViT cuts images into patches of {patch} px, and {size} px is not a "
                f"multiple of that. Use --size {max(1, round(size / patch)) * patch}."
            )
        network.set_input_size(img_size=(size, size))
        self._cuts = {stage: len(network.blocks) * stage // LAST for stage in (EARLY, MIDDLE, LAST)}
        self.stage_widths = dict.fromkeys(self._cuts, network.embed_dim)
        last = network.blocks[-1]
        self.has_class_attention = (
            network.global_pool == "token"
            and type(last) is Block
            and type(last.attn) is Attention
            and isinstance(last.attn.k_norm, nn.Identity)
        )
        self.middle_shape = self.last_shape = MapShape(network.embed_dim, size // patch)

    def resized(self, size: int) -> Backbone:
        patch = self.size // self.last_shape.side
        return TransformerBackbone(deepcopy(self.network), patch * ceil(size / patch))

    def pool(self, last: Features) -> Tensor:
        tokens = self._tokens(last.to(self.dtype))
        pooled: Tensor = self.network.forward_head(tokens, pre_logits=True)
        return pooled.float()

    def _front(self, images: Tensor, stage: int = MIDDLE) -> Features:
        network = self.network
        stem = [network.patch_embed, network._pos_embed, network.norm_pre]
        blocks = list(network.blocks)[: self._cuts[stage]]
        return self._features(run_layers([*stem, *blocks], images))

    def _back(self, features: Features, stage: int = MIDDLE) -> Features:
        blocks, tokens = list(self.network.blocks)[self._cuts[stage] :], self._tokens(features)
        tokens = run_layers(blocks[:-1], tokens)
        last = self._features(run_layers([*blocks[-1:], self.network.norm], tokens))
        if self.training or not blocks or not self.has_class_attention:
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
