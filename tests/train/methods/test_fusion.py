from types import SimpleNamespace

import torch
from torch import nn

from fgvc_train.data.feed import Batch
from fgvc_train.methods.fusion import FusionHead
from tests.support import build

CLASSES = 4


def photos(count):
    """Two branches' vectors side by side. Only the first knows the class; the other is noise."""
    labels = torch.arange(count) % CLASSES
    telling = torch.eye(CLASSES)[labels] + 0.1 * torch.randn(count, CLASSES)
    return torch.cat([telling, 50 * torch.randn(count, CLASSES)], dim=1), labels


def halves(vectors):
    return vectors.chunk(2, dim=1)


def head(weight, bias=0.0):
    layer = nn.Linear(CLASSES, CLASSES)
    layer.load_state_dict({"weight": weight, "bias": torch.full((CLASSES,), bias)})
    return layer


def fitted(vectors, labels, heads):
    fusion = FusionHead(CLASSES, 2, CLASSES)
    batches = [
        Batch(*pair, None, None) for pair in zip(vectors.split(7), labels.split(7), strict=True)
    ]
    feed = SimpleNamespace(plain=lambda _: batches, config=build("racnn").config)
    fusion.fit(feed, halves, heads)
    return lambda vectors: fusion(fusion.embed(halves(vectors)))


def test_each_branch_has_one_length_and_a_zero_vector_stays_finite():
    vectors = [torch.tensor([[3.0, 4.0]]), torch.tensor([[0.0, -0.01]]), torch.zeros(1, 2)]
    expected = torch.tensor([[9.6, 12.8, 0, -16, 0, 0]])
    torch.testing.assert_close(FusionHead(2, 3, CLASSES).embed(vectors), expected)


def test_heads_that_are_already_sure_and_right_are_fused_into_their_mean():
    labels = torch.arange(CLASSES)
    vectors = torch.cat([2 * torch.eye(CLASSES), 5 * torch.eye(CLASSES)], dim=1)
    heads = [head(20 * torch.eye(CLASSES), bias=1.0), head(4 * torch.eye(CLASSES), bias=3.0)]
    expected = (40 + 20) / 2 * torch.eye(CLASSES) + 2
    torch.testing.assert_close(fitted(vectors, labels, heads)(vectors), expected)


def test_fitting_overrules_a_branch_that_misleads():
    torch.manual_seed(0)
    heads = [head(torch.eye(CLASSES)), head(0.1 * torch.eye(CLASSES))]
    fused = fitted(*photos(200), heads)

    vectors, labels = photos(200)
    mean = sum(own(vector) for own, vector in zip(heads, halves(vectors), strict=True))
    assert (mean.argmax(1) == labels).float().mean() < 0.5
    assert (fused(vectors).argmax(1) == labels).float().mean() > 0.95
