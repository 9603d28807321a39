"""Choosing each part's templates among its crops from the training photos.

The templates ship, and a bundle must not show the user's photos. So each is a blend of several
crops, where the paper keeps a single one.
"""

from collections.abc import Iterable
from math import isqrt

import torch
from sklearn.cluster import spectral_clustering
from torch import Tensor

from fgvc_train.data.feed import Batch
from fgvc_train.methods.deeplac.geometry import into_view, is_known, upright
from fgvc_train.methods.deeplac.search import MutualInformation, PoseSearch, standardise

_MOST_CROPS = 2000
_CROPS_PER_CLUSTER = 4  # at least, on average
_BLENDED = 8
_BLOCK = 64


def fit_templates(
    search: PoseSearch, batches: Iterable[Batch], boxes: Tensor, clusters: int, seed: int
) -> None:
    """`boxes` [N,P,4] are in the photos' pixels. A part seen too seldom to blend stays flat."""
    patches, known = [], []
    for batch in batches:
        in_view = into_view(boxes[batch.indices], batch.transforms)
        poses = upright(in_view.nan_to_num())
        patches.append(search.patches(search.grey(batch.images), poses).cpu())
        known.append(is_known(in_view).cpu())
    random = torch.Generator().manual_seed(seed)
    per_part = torch.cat(patches).unbind(1), torch.cat(known).unbind(1)
    for table, crops, shown in zip(search.templates, *per_part, strict=True):
        if (count := int(shown.sum())) >= _BLENDED:
            drawn = crops[shown][torch.randperm(count, generator=random)[:_MOST_CROPS]]
            table.rows = choose_templates(drawn.to(boxes.device), clusters, seed)


def choose_templates(crops: Tensor, clusters: int, seed: int) -> Tensor:
    """[N,n] -> [2K,n]: a blend around each cluster's most typical crop, then the mirror images."""
    information = MutualInformation().to(crops.device)
    blocks = [information(block.unsqueeze(0), crops)[0] for block in crops.split(_BLOCK)]
    # The floor keeps the graph connected, even where a crop is flat.
    similarity = torch.cat(blocks).cpu().double().fill_diagonal_(0) + 1e-6
    groups = _cluster((similarity + similarity.T) / 2, clusters, seed)
    together = groups.unsqueeze(1) == groups
    centrality = (similarity * together).sum(1)
    central = [int((centrality * (groups == group)).argmax()) for group in groups.unique()]
    # By distance, not by MI, for which a negative is as near and would cancel out in a blend.
    nearest = torch.cdist(crops[central], crops).argsort(dim=1, stable=True)[:, :_BLENDED]
    chosen = standardise(crops[nearest].mean(1))
    mirrored = chosen.unflatten(1, (isqrt(crops.shape[1]), -1)).flip(2).flatten(1)
    return torch.cat([chosen, mirrored])


def _cluster(similarity: Tensor, clusters: int, seed: int) -> Tensor:
    clusters = min(clusters, len(similarity) // _CROPS_PER_CLUSTER)
    if clusters < 2:
        return torch.zeros(len(similarity), dtype=torch.long)
    groups = spectral_clustering(
        similarity.numpy(),
        n_clusters=clusters,
        assign_labels="cluster_qr",
        random_state=seed % 2**32,
    )
    return torch.from_numpy(groups)
