import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from fgvc_train.errors import SettingsError
from fgvc_train.methods.dcl import RegionConfusion
from tests.support import batch_for, build, disturb, images_for

grids = st.integers(2, 14).flatmap(
    lambda tiles: st.tuples(st.just(tiles), st.integers(1, tiles - 1))
)


@given(grids)
def test_a_shuffle_is_a_permutation_that_moves_tiles_less_than_2k(grid):
    tiles, reach = grid
    torch.manual_seed(0)
    confusion = RegionConfusion(tiles, reach)
    origin = confusion.draw(64)
    numbers = (origin[..., 0] * tiles + origin[..., 1]).flatten(1)
    assert torch.equal(numbers.sort(1).values, torch.arange(tiles**2).expand(64, -1))
    moves = (origin - confusion.identity(64)).abs()
    assert moves.max() < 2 * reach
    assert (moves.flatten(1).sum(1) > 0).all(), "no draw may be the identity"
    assert (moves.flatten(0, 2).sum(0) > 0).all(), "tiles move along both axes"


@given(grids)
def test_moving_the_tiles_back_restores_the_image_even_when_some_are_identical(grid):
    tiles, side = grid[0], 3
    torch.manual_seed(0)
    images = torch.rand(2, 3, tiles * side, tiles * side)
    images[:, :, :side] = 0.5
    confusion = RegionConfusion(*grid)
    origin = confusion.draw(2)
    shuffled, restored = confusion(images, origin), torch.empty_like(images)

    def tile(image, row, column):
        return image[:, row * side :, column * side :][:, :side, :side]

    for index in range(2):
        for row, column in confusion.identity(1).reshape(-1, 2).tolist():
            source = origin[index, row, column].tolist()
            tile(restored[index], *source).copy_(tile(shuffled[index], row, column))
    assert torch.equal(restored, images)


def test_the_alignment_loss_is_zero_at_its_target_and_its_head_starts_live():
    model = build("dcl")
    origin = model.confusion.draw(2)
    assert model.alignment_loss((origin + 0.5) / 4, origin) == 0
    assert model.alignment_loss((origin + 0.5) / 4 + 0.25, origin) == pytest.approx(0.25)
    located = model.locate(torch.rand(2, model.backbone.width, 4, 4))
    torch.testing.assert_close(located, torch.full((2, 4, 4, 2), 0.5), atol=0.05, rtol=0)


def test_a_blank_adversary_has_a_loss_of_ln_2():
    model = build("dcl")
    torch.nn.init.zeros_(model.adversary.weight)
    assert model.losses(batch_for(model, [0, 1]))["adversarial"].item() == pytest.approx(
        math.log(2)
    )


@pytest.mark.parametrize(("per_class", "targets"), [(False, [1, 1, 0, 0]), (True, [2, 3, 6, 7])])
def test_the_adversarial_gradient_is_that_of_ordinary_cross_entropy(per_class, targets):
    model = build("dcl", adversary_per_class=per_class)
    pooled = torch.randn(4, model.backbone.width, requires_grad=True)
    ours = model.adversarial_loss(pooled, torch.tensor([2, 3, 2, 3]))
    ordinary = F.cross_entropy(pooled @ model.adversary.weight.T, torch.tensor(targets))
    torch.testing.assert_close(
        torch.autograd.grad(ours, pooled), torch.autograd.grad(ordinary, pooled)
    )


def test_the_loss_weighs_three_terms_over_intact_and_shuffled_images():
    model = build("dcl", adversarial_weight=0.5, alignment_weight=0.25)
    batch, seen = batch_for(model, [0, 1]), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    terms = model.losses(batch)
    weighed = terms["classification"] + terms["adversarial"] / 2 + terms["alignment"] / 4
    torch.testing.assert_close(terms["loss"], weighed)
    assert torch.equal(seen[0][:2], batch.images)
    assert not torch.equal(seen[0][2:], batch.images)
    terms["loss"].backward()
    assert all(head.weight.grad.any() for head in (model.head, model.adversary, model.aligner))


@torch.no_grad()
def test_a_per_class_adversary_folds_into_a_classifier_of_plain_size():
    model = disturb(build("dcl", adversary_per_class=True))
    images, deployed = images_for(model, 2), model.deploy()
    pooled = model.backbone.pool(model.backbone(images))
    votes = model.adversary(pooled)
    expected = model.head(pooled) + votes[:, :4] + votes[:, 4:]
    torch.testing.assert_close(deployed(images)["logits"], expected)
    torch.testing.assert_close(model(images)["logits"], expected)
    plain = build("baseline").deploy()
    assert [w.shape for w in deployed.parameters()] == [w.shape for w in plain.parameters()]


@pytest.mark.parametrize(
    ("size", "grid"), [(448, (7, 2)), (224, (7, 2)), (256, (8, 2)), (64, (2, 1))]
)
def test_the_default_grid_is_the_divisor_nearest_to_7(size, grid):
    confusion = build("dcl", size=size).confusion
    assert (confusion.tiles, confusion.reach) == grid


@pytest.mark.parametrize(
    ("options", "message"),
    [({"size": 200}, "multiple of 32"), ({"tiles": 3}, "one of 2, 4"), ({"reach": 4}, "less than")],
)
def test_a_grid_that_does_not_fit_is_refused(options, message):
    with pytest.raises(SettingsError, match=message):
        build("dcl", **options)
