"""PCI (reconstructed): deep pairwise feature contrast interaction.

Two photos pass through one backbone. Partway, a vector made from both gates their maps, and each
map is mixed with itself and with the other by two learned, signed weights. A contrastive loss
draws the results together for photos of one class, and apart for photos of two.

This is a reconstruction from the paper's prose: we had neither its equations nor any code, so
every formula and the losses' constants are ours. So is pairing a photo with itself, which is how
one photo is classified and is therefore trained as well. A partner of the same class gives the
answer away, so only the single-image graph compares with other methods.
"""

from collections.abc import Callable, Sequence
from itertools import cycle, islice
from math import ceil
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fgvc._support.files import Record
from fgvc_train.backbones import Backbone, Features
from fgvc_train.config import RunConfig
from fgvc_train.config.recipe import Recipe
from fgvc_train.data.feed import Batch
from fgvc_train.methods.base import Method, Tensors, set_linear
from fgvc_train.methods.plain import heat_map


class PciSettings(Record):
    """The paper gives none of these, and treats all its data sets alike."""

    # After which the maps interact: a ResNet's `layer2` to `layer4`, or that quarter of a ViT.
    stage: Literal[2, 3, 4] = 3
    contrast_weight: float = Field(default=0.1, ge=0)  # lambda
    temperature: float = Field(default=0.5, gt=0)  # tau


class Interaction(nn.Module):
    """Row i meets only row i. Maps keep their precision, and the gates are computed in FP32."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(2 * width, width // 2), nn.ReLU(), nn.Linear(width // 2, width)
        )
        # At zero the network is the pretrained backbone.
        self.alpha = nn.Parameter(torch.zeros(()))
        self.beta = nn.Parameter(torch.zeros(()))

    def forward(self, own: Features, partner: Features) -> Features:
        """F + tanh(alpha) g F + tanh(beta) g' F', where the primes mark the partner's."""
        own_gate, partner_gate = self.gates(_mean(own), _mean(partner))
        kept = own.scaled(1 + self.alpha.tanh() * own_gate)
        return _each(torch.add, kept, partner.scaled(self.beta.tanh() * partner_gate))

    def alone(self, own: Features) -> Features:
        """`forward(own, own)`, reduced to one product."""
        mean = _mean(own)
        gate = torch.sigmoid(self._joint(mean, mean) * mean)
        return own.scaled(1 + (self.alpha.tanh() + self.beta.tanh()) * gate)

    def gates(self, own: Tensor, partner: Tensor) -> tuple[Tensor, Tensor]:
        """From the maps' means. The joint vector averages both orders, so neither is first."""
        joint = (self._joint(own, partner) + self._joint(partner, own)) / 2
        return torch.sigmoid(joint * own), torch.sigmoid(joint * partner)

    def _joint(self, first: Tensor, second: Tensor) -> Tensor:
        joint: Tensor = self.mlp(torch.cat([first, second], dim=1))
        return joint


class _Network(nn.Module):
    def __init__(self, method: "Pci") -> None:
        super().__init__()
        self.stage = method.settings.stage
        self.backbone = method.backbone
        self.interaction = method.interaction
        self.head = method.head


class SingleImagePci(_Network):
    def forward(self, images: Tensor) -> Tensors:
        mixed = self.interaction.alone(self.backbone.up_to(self.stage, images))
        last = self.backbone.onward(self.stage, mixed)
        embedding = self.backbone.pool(last)
        logits = self.head(embedding)
        heatmap = heat_map(last, self.head.weight, logits.argmax(1))
        return {"logits": logits, "embedding": embedding, "heatmap": heatmap}


class PairedPci(_Network):
    def forward(self, images: Tensor, partners: Tensor) -> Tensors:
        # Not one batch of both: parting it again would take a slice with computed bounds.
        own, partner = (self.backbone.up_to(self.stage, side) for side in (images, partners))
        return {"logits": self._logits(own, partner), "partner_logits": self._logits(partner, own)}

    def _logits(self, own: Features, partner: Features) -> Tensor:
        last = self.backbone.onward(self.stage, self.interaction(own, partner))
        logits: Tensor = self.head(self.backbone.pool(last))
        return logits


class Pci(Method):
    Settings = PciSettings
    paper_recipe = Recipe(epochs=100, lr=0.001, weight_decay=5e-4)
    group_size = 2

    def __init__(self, config: RunConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        self.settings = PciSettings.model_validate(config.settings)
        self.interaction = Interaction(backbone.stage_widths[self.settings.stage])
        self.head = nn.Linear(backbone.width, len(config.labels))

    def set_head(self, weight: Tensor) -> None:
        set_linear(self.head, weight)

    def batches(self, labels: Sequence[int], random: np.random.Generator) -> list[list[int]]:
        """Two neighbouring photos from each of N classes. A class's only photo is taken twice."""
        by_class: dict[int, list[int]] = {}
        for index in random.permutation(len(labels)).tolist():
            by_class.setdefault(labels[index], []).append(index)
        queues = [cycle(photos) for photos in by_class.values()]
        sizes = np.array([len(photos) for photos in by_class.values()])
        classes = min(self.config.recipe.batch_size // 2, len(queues))
        turns = np.zeros(len(queues))
        batches = []
        for _ in range(ceil(len(labels) / (2 * classes))):
            # The classes least far through their photos, so that an epoch shows each about once.
            due = np.argsort((turns + random.random(len(queues))) / sizes)[:classes]
            turns[due] += 1
            chosen = random.permutation(due)
            batches.append([index for class_ in chosen for index in islice(queues[class_], 2)])
        return batches

    def losses(self, batch: Batch) -> Tensors:
        """For a batch from `batches`. The layers before the interaction see each photo once."""
        features = self.backbone.up_to(self.settings.stage, batch.images)
        roles = partner_rows(len(batch.labels), batch.labels.device)
        positive, negative, itself = roles
        own, partner = (_rows(features, rows) for rows in (itself.repeat(3), roles.flatten()))
        embedding = self._embed(own, partner)
        classification = self.cross_entropy(self.head(embedding), batch.labels.repeat(3))

        in_positive, in_negative, _ = embedding.chunk(3)
        # Every pair has one even row, so these count each pair once.
        contrast = contrastive_loss(
            F.cosine_similarity(in_positive, in_positive[positive])[::2],
            F.cosine_similarity(in_negative, in_negative[negative])[::2],
            self.settings.temperature,
        )
        loss = classification + self.settings.contrast_weight * contrast
        return {"loss": loss, "classification": classification, "contrast": contrast}

    def forward(self, images: Tensor) -> Tensors:
        features = self.backbone.up_to(self.settings.stage, images)
        embedding = self._embed(features, features)
        return {"logits": self.head(embedding), "embedding": embedding}

    def forward_pair(self, images: Tensor, partners: Tensor) -> Tensors:
        features = self.backbone.up_to(self.settings.stage, torch.cat([images, partners]))
        exchanged = _each(lambda values: values.roll(len(images), 0), features)
        logits, partner_logits = self.head(self._embed(features, exchanged)).chunk(2)
        return {"logits": logits, "partner_logits": partner_logits}

    def deploy(self) -> nn.Module:
        return SingleImagePci(self)

    def deploy_pair(self) -> nn.Module:
        return PairedPci(self)

    def _embed(self, own: Features, partner: Features) -> Tensor:
        mixed = self.interaction(own, partner)
        return self.backbone.pool(self.backbone.onward(self.settings.stage, mixed))


def partner_rows(count: int, device: torch.device) -> Tensor:
    """[3,count]: each photo's partner in its positive pair, in its negative pair, and alone.

    Of the rows a0 b0 a1 b1 ..., (a0, b0) is a positive pair and (b0, a1) a negative one. The last
    b goes with a0.
    """
    rows = torch.arange(count, device=device)
    to_classmate = 1 - 2 * (rows % 2)
    return torch.stack([rows + to_classmate, (rows - to_classmate) % count, rows])


def contrastive_loss(positive: Tensor, negative: Tensor, temperature: float) -> Tensor:
    """From the pairs' cosines, [N] each. Each positive pair competes with all negative pairs."""
    odds = (negative / temperature).logsumexp(0) - positive / temperature
    return F.softplus(odds).mean()


def _mean(features: Features) -> Tensor:
    return features.map.mean((2, 3)).float()


def _rows(features: Features, rows: Tensor) -> Features:
    return _each(lambda values: values[rows], features)


def _each(operation: Callable[..., Tensor], *features: Features) -> Features:
    """On the maps, and alike on a ViT's class and register tokens."""
    maps, prefixes, _ = zip(*features, strict=True)
    return Features(operation(*maps), None if prefixes[0] is None else operation(*prefixes))
