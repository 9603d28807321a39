"""One linear head over the pooled vectors of several branches."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fgvc_train.backbones import Features
from fgvc_train.data.feed import Feed
from fgvc_train.engine.linear import fit_linear, log_shares
from fgvc_train.methods.plain import heat_map

_LENGTH = 16
# Holds the fit near its start. The branches have learnt these very photos, so an unbound fit
# would only grow surer of them.
_ANCHOR = 0.1


class FusionHead(nn.Module):
    def __init__(self, width: int, branches: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width * branches, classes)

    def embed(self, vectors: Sequence[Tensor]) -> Tensor:
        """Each at the same length, so that no branch outweighs another by its scale."""
        lengths = [
            vector.square().sum(1, keepdim=True).clamp_min(1e-12).sqrt() for vector in vectors
        ]
        return _LENGTH * torch.cat([v / n for v, n in zip(vectors, lengths, strict=True)], dim=1)

    def forward(self, embedding: Tensor) -> Tensor:
        logits: Tensor = self.linear(embedding)
        return logits

    def heat_map(self, whole: Features, logits: Tensor) -> Tensor:
        """Of the first branch, which sees the whole photo."""
        return heat_map(whole, self.linear.weight[:, : whole.map.shape[1]], logits.argmax(1))

    @torch.no_grad()
    def fit(
        self,
        feed: Feed,
        branches: Callable[[Tensor], Sequence[Tensor]],
        heads: Sequence[nn.Linear],
    ) -> None:
        """Start as the mean of the branches' own `heads`, then fit on their cached vectors."""
        cached = [(branches(batch.images), batch.labels) for batch in feed.plain("train")]
        vectors = [torch.cat(parts) for parts in zip(*(v for v, _ in cached), strict=True)]
        labels = torch.cat([labels for _, labels in cached])
        scaled = [
            head.weight * vector.norm(dim=1).mean() / _LENGTH
            for head, vector in zip(heads, vectors, strict=True)
        ]
        start = torch.cat(scaled, dim=1) / len(heads)
        bias = torch.stack([head.bias for head in heads]).mean(0)

        embedding = self.embed(vectors)
        offsets = F.linear(embedding, start, bias)
        if feed.config.recipe.balance:
            offsets += log_shares(labels, len(bias))
        self.linear.weight.copy_(start + fit_linear(embedding, labels, offsets, _ANCHOR))
        self.linear.bias.copy_(bias)
