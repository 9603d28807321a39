"""The search for the pose in which a part is most like one of its templates."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fgvc_train.backbones import Normalise
from fgvc_train.methods.deeplac.geometry import Poses, cut, move_table, moved
from fgvc_train.methods.deeplac.settings import DeepLacSettings
from fgvc_train.methods.deeplac.table import Table
from fgvc_train.methods.deeplac.valve import closeness
from fgvc_train.methods.sampling import centred_grid

LEVELS = 8  # G
_LUMA = (0.299, 0.587, 0.114)
# The grey image's side, in patch sides: so a head is sampled at about its own resolution.
_GREY_SIDE = 3.5


def standardise(patches: Tensor) -> Tensor:
    """[...,n] -> 0..1, whatever a patch's brightness and contrast. A flat one becomes 0.5."""
    centred = patches - patches.mean(-1, keepdim=True)
    deviation = (centred * centred).mean(-1, keepdim=True).sqrt()
    return (0.5 + centred / (5 * deviation + 0.01)).clamp(0, 1)


class MutualInformation(nn.Module):
    """Between grey patches, computed as one matrix product."""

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


class Match(NamedTuple):
    poses: Poses  # each part's winner
    information: Tensor  # [B,P]: its MI with the best template
    margin: Tensor  # [B,P]: its energy's lead over the runner-up


class PoseSearch(nn.Module):
    luma: Tensor
    grid: Tensor
    moves: Tensor
    move_numbers: Tensor
    prior: Tensor

    def __init__(
        self, settings: DeepLacSettings, size: int, parts: int, normalise: Normalise
    ) -> None:
        super().__init__()
        side = settings.patch_side or min(max(size // 14, 16), 32)
        self.shrink = max(1, round(size / side / _GREY_SIDE))
        self.information = MutualInformation()
        # Each [T,n]. They start flat, which matches nothing and so leaves every box as it is.
        self.templates = nn.ModuleList(Table(torch.full((1, side**2), 0.5)) for _ in range(parts))

        moves = move_table()
        prior = settings.closeness_weight * closeness(moves[:, :2])
        prior[0] += settings.stay_bonus
        constants = {
            # The mean need not be put back, since every patch is standardised.
            "luma": torch.tensor(_LUMA).reshape(1, 3, 1, 1) * normalise.std / 255,
            "grid": centred_grid(side).flatten(0, 1).T.contiguous(),
            "moves": moves,
            "move_numbers": torch.arange(len(moves)),
            "prior": prior,
        }
        for name, values in constants.items():
            self.register_buffer(name, values, persistent=False)

    def forward(self, images: Tensor, boxes: Tensor) -> Match:
        """In training, call it without gradients and outside autocast."""
        grey = self.grey(images)
        parts = [
            self._information(grey, boxes[:, part : part + 1], templates.get_buffer("rows"))
            for part, templates in enumerate(self.templates)
        ]
        information = torch.stack(parts, dim=1)  # [B,P,Q]
        energy = information + self.prior
        best = energy.argmax(2)
        # A mask, since TensorRT restricts TopK. No energy is below 0, so it hides the winner.
        won = (self.move_numbers == best.unsqueeze(2)).float()
        return Match(
            moved(boxes, self.moves.index_select(0, best.flatten()).reshape(*best.shape, -1)),
            (information * won).sum(2),
            energy.amax(2) - (energy * (1 - won)).amax(2),
        )

    def grey(self, images: Tensor) -> Tensor:
        return (F.avg_pool2d(images, self.shrink) * self.luma).sum(1, keepdim=True)

    def patches(self, grey: Tensor, poses: Poses) -> Tensor:
        """[B,K,n], in 0..1."""
        return standardise(cut(grey, poses, self.grid).squeeze(1))

    def _information(self, grey: Tensor, boxes: Tensor, templates: Tensor) -> Tensor:
        """[B,Q]: each candidate's MI with the template that suits it best."""
        patches = self.patches(grey, moved(boxes, self.moves))
        if torch.compiler.is_exporting() or not grey.is_cpu:
            whole_batch: Tensor = self.information(patches, templates).amax(2)
            return whole_batch
        # One image's histograms fit in a CPU's cache, and a batch's do not.
        return torch.cat([self.information(one, templates).amax(2) for one in patches.split(1)])
