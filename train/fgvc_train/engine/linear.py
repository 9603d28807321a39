"""A linear classifier, fitted in one go on vectors that are all in memory."""

import torch
from torch import Tensor
from torch.nn import functional as F

_LEAST_SPREAD = 0.2  # of the mean's length


def fit_linear(vectors: Tensor, labels: Tensor, offsets: Tensor, penalty: float) -> Tensor:
    """W [C,D] with the least mean cross-entropy of `vectors` W' + `offsets`, + `penalty` |W|^2.

    `labels` are class numbers [N], or probabilities [N,C].
    """
    weight = vectors.new_zeros(offsets.shape[-1], vectors.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight], history_size=20, max_iter=100, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = (
            F.cross_entropy(vectors @ weight.T + offsets, labels) + penalty * weight.square().sum()
        )
        total.backward()
        return total

    optimizer.step(loss)
    return weight.detach()


def spread_of(vectors: Tensor) -> Tensor:
    """The RMS distance from their mean, with a floor that makes it safe to divide by."""
    least = _LEAST_SPREAD * vectors.mean(0).norm() + 1e-6
    return vectors.var(0, correction=0).sum().sqrt().maximum(least)


def log_shares(labels: Tensor, classes: int) -> Tensor:
    """[C]. Added to the logits in a loss, it leaves the logits themselves free of class sizes.

    This is logit adjustment (Menon et al., ICLR 2021). Showing a rare class's few photos more often
    does little once the network has memorised them.
    """
    counts = torch.bincount(labels, minlength=classes).clamp_min(1)
    return (counts / counts.max()).log()
