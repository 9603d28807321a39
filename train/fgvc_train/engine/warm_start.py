"""Fitting the head on the frozen backbone first.

Training then starts from that classifier's accuracy, and the gradients of a random head never reach
the pretrained features (Kumar et al., ICLR 2022).
"""

import torch

from fgvc_train.data.feed import Feed
from fgvc_train.engine.distributed import ProcessGroup
from fgvc_train.engine.linear import fit_linear, log_shares, spread_of
from fgvc_train.methods.base import Method

_MAX_PHOTOS = 50_000
# Of |W|^2 against the summed cross-entropy, for vectors that lie about 1 from their mean.
_PENALTY = 0.03


@torch.no_grad()
def warm_start(model: Method, feed: Feed, group: ProcessGroup) -> None:
    model.eval()
    all_labels = torch.tensor(feed.labels("train"))
    chosen = _from_each_class(all_labels, max(_MAX_PHOTOS // len(model.config.labels), 2))
    own = []
    for batch in feed.plain("train", group.shard(chosen)):
        with feed.device.autocast():
            own.append((model.pooled(batch.images).float().cpu(), batch.labels.cpu()))
    seen = [pair for shard in group.gather(own) for pair in shard]
    vectors, labels = (torch.cat(parts).to(feed.device.place) for parts in zip(*seen, strict=True))

    # Where large classes were cut short, this also gives them back their weight.
    offsets = log_shares(labels, len(model.config.labels))
    if not model.config.recipe.balance:
        offsets -= log_shares(all_labels, len(offsets)).to(offsets)
    spread = spread_of(vectors)
    model.set_head(fit_linear(vectors / spread, labels, offsets, _PENALTY / len(labels)) / spread)


def _from_each_class(labels: torch.Tensor, most: int) -> list[int]:
    """Evenly through each class's photos, since neighbours are often near-duplicates."""
    members = labels.argsort(stable=True).split(labels.bincount().tolist())
    return torch.cat([photos[:: -(-len(photos) // most)] for photos in members]).tolist()
