"""Mutual information between grey patches, as one matrix product."""

import torch
from torch import Tensor, nn

LEVELS = 8  # G


def standardise(patches: Tensor) -> Tensor:
    """[...,n] -> 0..1, whatever a patch's brightness and contrast. A flat one becomes 0.5."""
    centred = patches - patches.mean(-1, keepdim=True)
    deviation = (centred * centred).mean(-1, keepdim=True).sqrt()
    return (0.5 + centred / (5 * deviation + 0.01)).clamp(0, 1)


class MutualInformation(nn.Module):
    levels: Tensor

    def __init__(self) -> None:
        super().__init__()
        levels = torch.arange(LEVELS, dtype=torch.float32).unsqueeze(1)
        self.register_buffer("levels", levels, persistent=False)

    def forward(self, patches: Tensor, templates: Tensor) -> Tensor:
        """Patches [B,Q,n] and templates [T,n], both in 0..1 -> [B,Q,T], in nats."""
        codes, template_codes = self.encode(patches), self.encode(templates)
        apart = _entropy(codes.mean(-1), 2).unsqueeze(2) + _entropy(template_codes.mean(-1), 1)
        return (apart - _entropy(self.joint(codes, template_codes), 2)).relu()

    def encode(self, patches: Tensor) -> Tensor:
        """[...,n] -> [...,G,n]: each pixel shared between its two nearest levels.

        With hard bins, rounding would put a pixel in different ones on different runtimes.
        """
        distance = ((LEVELS - 1) * patches.unsqueeze(-2) - self.levels).abs_()
        return (1 - distance).relu_()

    def joint(self, codes: Tensor, template_codes: Tensor) -> Tensor:
        """[B,Q,G,n] and [T,G,n] -> [B,Q,G*G,T]: every pair's histogram."""
        count, _, pixels = template_codes.shape
        columns = template_codes.permute(2, 1, 0).flatten(1) / pixels  # [n,G*T]
        return (codes.flatten(1, 2) @ columns).reshape(-1, codes.shape[1], LEVELS**2, count)


def _entropy(histograms: Tensor, axis: int) -> Tensor:
    return -(histograms * histograms.clamp_min(1e-9).log_()).sum(axis)
