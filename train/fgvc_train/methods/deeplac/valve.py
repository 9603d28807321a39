"""The valve linkage function: a factor of 1 through which a gradient passes the search."""

import torch
from torch import Tensor

from fgvc_train.methods.deeplac.geometry import centre_and_sides


def closeness(shifts: Tensor) -> Tensor:
    """rho, for shifts [...,2] in widths and heights of the box. Sigma is a quarter of those."""
    return torch.exp(-(4 * shifts).square().sum(-1) / 2)


def alignment_energy(boxes: Tensor, centres: Tensor, information: Tensor, weight: float) -> Tensor:
    """E_a(L) [B,P], for the winning poses' centres and MI. Only L's centre carries a gradient."""
    centre, sides = centre_and_sides(boxes)
    return information.detach() + weight * closeness((centres.detach() - centre) / sides.detach())


def valve(crops: Tensor, energy: Tensor) -> Tensor:
    """P = crop * E_a(L) / e, for crops [B,3,s,s] and their energies [B]."""
    return crops.detach() * (energy / energy.detach()).reshape(-1, 1, 1, 1)
