"""What a method gives the training loop and export."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fgvc._support.files import Record
from fgvc.bundle.manifest import Zooms
from fgvc_train.backbones import Backbone, Normalise
from fgvc_train.config import RunConfig
from fgvc_train.config.recipe import Recipe
from fgvc_train.data.feed import Batch, Feed
from fgvc_train.engine.linear import log_shares
from fgvc_train.errors import SettingsError

Tensors = dict[str, Tensor]


class NoSettings(Record):
    pass


@dataclass(frozen=True)
class Phase:
    """A stretch of training. All that is not in `modules` is frozen and in eval mode.

    Phases with one name, as in an alternation, share one optimiser and one rate schedule.
    """

    name: str
    share: float  # of the run's steps, relative to the other phases
    modules: Sequence[nn.Module]
    # "loss" is minimised; every scalar in the result is logged.
    losses: Callable[[Batch], Tensors]
    # Train with Adam at this constant rate, rather than by the recipe.
    adam_lr: float | None = None
    # Runs before the phase, in eval mode and without gradients. It keeps its results in parameters
    # or buffers, and gives the same ones if it is interrupted and repeated.
    prepare: Callable[[Feed], None] | None = None


class Method(nn.Module, ABC):
    """A network with its losses and phases, and the stripped copy of it that ships."""

    Settings: ClassVar[type[Record]] = NoSettings
    paper_recipe: ClassVar[Recipe]
    # Recipe fields and settings that `--recipe auto` changes for this method.
    auto_changes: ClassVar[Mapping[str, Any]] = {}
    # Further changes, on a pretrained ConvNeXt or ViT.
    light_tuning_changes: ClassVar[Mapping[str, Any]] = {}
    # Attribute -> what it is, for each module that `deploy` leaves out.
    training_only: ClassVar[Mapping[str, str]] = {}
    # The neighbours in a batch that belong together.
    group_size: ClassVar[int] = 1
    # What the manifest says of the deployed graph. See `fgvc.bundle.manifest.Graph`.
    zooms: ClassVar[Zooms | None] = None
    choices: ClassVar[Mapping[str, str]] = {}

    log_shares: Tensor
    # Set by a model that is given whole photos at this size, rather than the run's own views.
    glance_size: int | None = None

    def __init__(self, config: RunConfig, backbone: Backbone) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone
        self.normalise = Normalise(backbone)
        self.register_buffer("log_shares", torch.zeros(len(config.labels)), persistent=False)

    def phases(self) -> list[Phase]:
        """By default one, in which every weight trains on `losses`."""
        return [Phase("train", 1, [self], self.losses)]

    def losses(self, batch: Batch) -> Tensors:
        raise NotImplementedError

    @abstractmethod
    def forward(self, images: Tensor) -> Tensors:
        """The training model's own results in eval mode, against which export is checked.

        They are named like the deployed outputs. Each further `<branch>_logits` is scored too.
        """

    @abstractmethod
    def deploy(self) -> nn.Module:
        """Normalised images -> `logits`, `embedding`, `heatmap` and the method's own outputs.

        It may share modules with the method: export copies it before changing anything.
        """

    @abstractmethod
    def set_head(self, weight: Tensor) -> None:
        """Before training: classify as nearly as possible by `weight` [C,D] on `pooled`."""

    def pooled(self, images: Tensor) -> Tensor:
        return self.backbone.pool(self.backbone(images))

    def deploy_pair(self) -> nn.Module | None:
        """(images, partners) -> `logits` and `partner_logits`, if the method has such a graph."""
        return None

    def forward_pair(self, images: Tensor, partners: Tensor) -> Tensors:
        """What `forward` is to `deploy`, this is to `deploy_pair`."""
        raise NotImplementedError

    @property
    def regions(self) -> tuple[str, ...]:
        """A name for each row of the output `boxes`: x1, y1, x2, y2 in 0..1 over the input."""
        return ()

    def forward_at(self, images: Tensor, given: Tensors) -> Tensors:
        """For a method with regions: `forward`, but looking where the outputs `given` say.

        Its `boxes` stay those that it would have chosen itself.
        """
        raise NotImplementedError

    def batches(self, labels: Sequence[int], random: np.random.Generator) -> list[list[int]]:
        """One epoch, as indices into `labels`. Every epoch has the same number of batches."""
        size = min(self.config.recipe.batch_size, len(labels))
        # The last batch is filled from the first: batch norm needs more than a few photos.
        order = np.resize(random.permutation(len(labels)), (ceil(len(labels) / size), size))
        batches: list[list[int]] = order.tolist()
        return batches

    def slices(self, batch: list[int], count: int) -> list[list[int]]:
        """A batch in equal parts of at least two groups. The last is filled from the first."""
        size = self.group_size * max(2, ceil(len(batch) / self.group_size / count))
        parts: list[list[int]] = np.resize(batch, (count, size)).tolist()
        return parts

    def require_slices(self, count: int) -> None:
        batch_size, least = self.config.recipe.batch_size, 2 * self.group_size
        if batch_size < least * count:
            raise SettingsError(
                f"A batch size of {batch_size} is too small, because this method needs at least "
                f"{least} photos in each forward pass. Use --batch-size {least * count} or more"
                + (", or lower --accumulate." if count > 1 else ".")
            )

    def note_sampling(self, labels: Tensor) -> None:
        """The labels that an epoch shows."""
        if self.config.recipe.balance:
            self.log_shares.copy_(log_shares(labels, len(self.log_shares)))

    def finish(self, feed: Feed) -> None:
        """Runs after the last phase, like `Phase.prepare`: for what is fitted in one go."""

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        smoothing, logits = self.config.recipe.label_smoothing, logits.float()
        if not self.config.recipe.balance:
            return F.cross_entropy(logits, labels, label_smoothing=smoothing)
        # Smoothing the adjusted logits would raise the rare classes a second time.
        adjusted = F.cross_entropy(logits + self.log_shares, labels)
        return adjusted.lerp(-logits.log_softmax(1).mean(), smoothing)


@torch.no_grad()
def set_linear(head: nn.Linear, weight: Tensor) -> None:
    head.weight.copy_(weight)
    if head.bias is not None:
        head.bias.zero_()
