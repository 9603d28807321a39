"""Preparing a backbone's linear layers for INT8, from what they are given on some photos.

A few channels of a ViT's activations are far larger than the rest, and waste most of the 256 steps.
`balance` scales those down and their weights up, as in SmoothQuant (Xiao et al., ICML 2023).
`round_weights` then lets each weight make up for the rounding errors before it, as in GPTQ
(Frantar et al., ICLR 2023). On DINOv2-S, the two remove over half of INT8's squared error.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from fgvc_export.graph.blocks import PlainAttention

# How much of the channels' imbalance moves from the activations to the weights.
_MOVED = 0.7
# Added to the inputs' second moments, as a share of their mean, so that they can be inverted.
_DAMPING = 0.01
_BLOCK = 64


@torch.no_grad()
def balance(backbones: Sequence[nn.Module], run: Callable[[], object]) -> None:
    """In place, with the same results. `run` passes the photos through the backbones."""
    # A linear layer -> the weights whose rows produce its input's channels.
    sources: dict[nn.Linear, list[Tensor]] = {}
    for block in _parts(backbones):
        attention = getattr(block, "attn", None)
        if not isinstance(attention, PlainAttention):
            continue
        values = slice(-attention.proj.in_features, None)
        sources[attention.proj] = [attention.qkv.weight[values], attention.qkv.bias[values]]
        for norm, layer in (
            (block.norm1, attention.qkv),
            (block.norm2, getattr(block.mlp, "fc1", 0)),
        ):
            if (
                isinstance(norm, nn.LayerNorm)
                and norm.elementwise_affine
                and type(layer) is nn.Linear
            ):
                sources[layer] = list(norm.parameters())
    largest = _observed(sources, run, lambda inputs: inputs.abs().amax(0), torch.maximum)
    for layer, inputs in largest.items():
        weights = layer.weight.abs().amax(0)
        factors = inputs.clamp_min(1e-3) ** _MOVED / weights.clamp_min(1e-4) ** (1 - _MOVED)
        factors /= factors.median()  # so that FP16 holds both sides
        layer.weight.mul_(factors)
        for weight in sources[layer]:
            weight.div_(factors.reshape(-1, *[1] * (weight.ndim - 1)))


@torch.no_grad()
def round_weights(backbones: Sequence[nn.Module], run: Callable[[], object], steps: int) -> None:
    """In place, onto `steps` steps between 0 and each output's largest weight."""
    layers = [part for part in _parts(backbones) if type(part) is nn.Linear]
    for layer, moments in _observed(layers, run, lambda x: x.T @ x, torch.add).items():
        layer.weight.copy_(rounded(layer.weight, moments, steps))


def rounded(weight: Tensor, moments: Tensor, steps: int) -> Tensor:
    """`weight` [out,in] on its grid, with little error for inputs x whose x'x is `moments`."""
    order = moments.diag().argsort(descending=True)
    damping = _DAMPING * moments.diag().mean().clamp_min(1e-12) * torch.eye(len(order))
    lower = torch.linalg.cholesky((moments + damping)[order][:, order].double())
    spread = torch.linalg.cholesky(torch.cholesky_inverse(lower), upper=True).float()
    step = weight.abs().amax(1).clamp_min(1e-12) / steps
    columns = (weight[:, order] / step[:, None]).T.contiguous()
    # Each output's largest weight keeps its value, since the quantiser takes its scale from it.
    fixed = columns.round().where(columns.abs() == columns.abs().amax(0), torch.nan)
    for start in range(0, len(columns), _BLOCK):
        stop = min(start + _BLOCK, len(columns))
        errors = torch.zeros_like(columns[start:stop])
        for i in range(start, stop):
            whole = columns[i].round().clamp(-steps, steps).where(fixed[i].isnan(), fixed[i])
            errors[i - start] = (columns[i] - whole) / spread[i, i]
            columns[i + 1 : stop] -= spread[i, i + 1 : stop, None] * errors[i - start]
            columns[i] = whole
        columns[stop:] -= spread[start:stop, stop:].T @ errors
    return (columns * step).T[:, order.argsort()]


def _parts(backbones: Sequence[nn.Module]) -> list[nn.Module]:
    return list(nn.ModuleList(backbones).modules())


def _observed(
    layers: Iterable[nn.Linear],
    run: Callable[[], object],
    statistic: Callable[[Tensor], Tensor],
    combine: Callable[[Tensor, Tensor], Tensor],
) -> dict[nn.Linear, Tensor]:
    """A statistic of each layer's inputs [N,in]. A layer that is never called has none."""
    found: dict[nn.Linear, Tensor] = {}

    def note(layer: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        value = statistic(inputs[0].flatten(0, -2))
        found[layer] = combine(found[layer], value) if layer in found else value

    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    if hooks:
        run()
    for hook in hooks:
        hook.remove()
    return found
