"""The training model's own results on photos."""

from collections.abc import Iterable

import torch

from fgvc_train.data.feed import Batch
from fgvc_train.engine.distributed import ProcessGroup
from fgvc_train.methods.base import Method


@torch.no_grad()
def accuracies(
    model: Method, batches: Iterable[Batch], group: ProcessGroup | None = None
) -> dict[str, float]:
    """Top-1 in per cent, in FP32: `top1`, and `<branch>_top1` for each branch of the method.

    It is NaN where the logits are not finite. Each process passes its own batches.
    """
    model.eval()
    own = []
    for batch in batches:
        for name, logits in model(batch.images).items():
            if name.endswith("logits"):
                correct = (logits.argmax(1) == batch.labels).where(
                    logits.isfinite().all(1), torch.nan
                )
                own.append((name.replace("logits", "top1"), correct.cpu()))
    hits: dict[str, list[torch.Tensor]] = {}
    for shard in (group or ProcessGroup()).gather(own):
        for name, correct in shard:
            hits.setdefault(name, []).append(correct)
    return {name: 100 * torch.cat(parts).double().mean().item() for name, parts in hits.items()}
