"""The attention proposal net. A square is (x, y, half-side), in 0..1 over the image it lies in."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fgvc_train.backbones import MapShape
from fgvc_train.methods.sampling import centred_grid

# The paper's rule: a square keeps at least a third of its parent's side.
MIN_HALF_SIDE = 1 / 6
_CELLS = 7
_CHANNELS = 64
_HIDDEN = 1024
# Adam moves every weight equally fast. This lets the pointer's few keep up with the dense layers.
_POINTER_GAIN = 30
# Undoes the slopes of the sigmoid (1/4) and of the centre's range (1/2).
_POINTER_REACH = 8


class ProposalNet(nn.Module):
    """The paper's two dense layers, and beside them a pointer, which is ours.

    Dense layers must learn every position separately, which takes many steps. The pointer scores
    all cells with the same weights and pulls the centre towards the best ones.
    """

    cell_centres: Tensor

    def __init__(self, shape: MapShape, max_half_side: float) -> None:
        super().__init__()
        self.max_half_side = max_half_side
        cells = min(_CELLS, shape.side)
        stride = shape.side // cells
        # Adaptive pooling exports as one operator only where the sides divide.
        self.pool = nn.AvgPool2d(shape.side - (cells - 1) * stride, stride)
        self.reduce = nn.Conv2d(shape.channels, _CHANNELS, kernel_size=1)
        self.hidden = nn.Linear(_CHANNELS * cells**2, _HIDDEN)
        self.output = nn.Linear(_HIDDEN, 3)
        self.pointer = nn.Conv2d(_CHANNELS, 1, kernel_size=1, bias=False)
        for weight in (*self.output.parameters(), self.pointer.weight):
            nn.init.zeros_(weight)
        self.register_buffer("cell_centres", centred_grid(cells).flatten(0, 1))

    def forward(self, map_: Tensor) -> Tensor:
        """[B,3]: a square inside the image that `map_` [B,D,h,w] describes."""
        cells = F.relu(self.reduce(_standardised(self.pool(map_.detach()))))
        dense = self.output(self.hidden(cells.flatten(1)).tanh()).float()
        attention = (_POINTER_GAIN * self.pointer(cells).float()).flatten(1).softmax(1)
        pull = _POINTER_REACH * (attention.unsqueeze(2) * self.cell_centres).sum(1)
        half_side = MIN_HALF_SIDE + (self.max_half_side - MIN_HALF_SIDE) * dense[:, 2:].sigmoid()
        centre = half_side + (1 - 2 * half_side) * (dense[:, :2] + pull).sigmoid()
        return torch.cat([centre, half_side], dim=1)

    def target(self, activation: Tensor) -> Tensor:
        """[B,3]: the square of middling size on the peak of `activation` [B,h,w].

        The peak is a weighted mean of the highest cells: a coarse map has few cells to choose from.
        """
        heights = activation.float().flatten(1)
        heights = heights - heights.amin(1, keepdim=True)
        weights = F.normalize(heights, p=torch.inf) ** 4
        side = activation.shape[-1]
        centres = centred_grid(side).flatten(0, 1).to(activation.device)
        offsets = (F.normalize(weights, p=1).unsqueeze(2) * centres).sum(1)
        # Padded strides, as in a ResNet, make a cell see up to half a cell above and left of its
        # place. So that much of an offset common to the whole batch is the backbone's.
        peak = 0.5 + offsets - offsets.mean(0).clamp(-0.5 / side, 0.5 / side)
        half_side = (MIN_HALF_SIDE + self.max_half_side) / 2
        return F.pad(peak.clamp(half_side, 1 - half_side), (0, 1), value=half_side)


def _standardised(map_: Tensor) -> Tensor:
    """How each cell differs from the rest, at one scale, so that one rate suits any backbone."""
    contrast = map_ - map_.mean((2, 3), keepdim=True)
    return contrast / (contrast.square().mean((1, 2, 3), keepdim=True) + 1e-6).sqrt()
