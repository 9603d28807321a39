import math
from collections import Counter

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from fgvc_train.backbones import MIDDLE, Features
from fgvc_train.errors import SettingsError
from fgvc_train.methods.pci import Interaction, contrastive_loss, partner_rows
from fgvc_train.training import train
from tests.support import FAMILIES, batch_for, build, disturb, images_for, tiny_request

every_stage = pytest.mark.parametrize("stage", [2, 3, 4])
every_family = pytest.mark.parametrize("backbone", FAMILIES)


@torch.no_grad()
def interacting(backbone=FAMILIES[0], **changes):
    model = disturb(build("pci", backbone, **changes))
    model.interaction.alpha.fill_(-0.4)
    model.interaction.beta.fill_(0.9)
    return model


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@every_family
@every_stage
@torch.no_grad()
def test_it_starts_as_the_plain_backbone_whatever_the_partner(backbone, stage):
    model = build("pci", backbone, stage=stage).eval()
    disturb(model.backbone)
    images, partners = images_for(model, 4).chunk(2)
    plain = model.head(model.backbone.pool(model.backbone(images)))
    assert_close(model.deploy()(images)["logits"], plain)
    assert_close(model.deploy_pair()(images, partners)["logits"], plain)


@every_family
@every_stage
@torch.no_grad()
def test_one_image_is_a_pair_with_itself_and_a_pair_has_no_order(backbone, stage):
    model = interacting(backbone, stage=stage)
    images, partners = images_for(model, 4).chunk(2)
    paired, single = model.deploy_pair(), model.deploy()(images)["logits"]
    assert_close(paired(images, images), {"logits": single, "partner_logits": single})

    pair, exchanged = paired(images, partners), paired(partners, images)
    assert not torch.allclose(pair["logits"], single, atol=1e-3)
    assert_close(pair["logits"], exchanged["partner_logits"])
    assert_close(pair["partner_logits"], exchanged["logits"])
    assert_close(pair, model.forward_pair(images, partners))


def test_the_stages_are_a_resnets_layers():
    model = build("pci", "resnet18", size=64, stage=2)
    assert model.backbone.stage_widths == {2: 128, 3: 256, 4: 512}
    assert model.backbone.up_to(2, images_for(model, 2)).map.shape == (2, 128, 8, 8)


@torch.no_grad()
def test_the_interaction_adds_both_gated_maps_with_signed_weights():
    interaction = disturb(Interaction(6))
    interaction.alpha.fill_(math.atanh(0.5))
    interaction.beta.fill_(math.atanh(-0.25))
    a, b = 2 * torch.randn(2, 1, 6, 1, 1) + torch.randn(2, 1, 6, 3, 3)
    va, vb = a.mean((2, 3)), b.mean((2, 3))
    joint = interaction.mlp(torch.cat([torch.cat([va, vb], 1), torch.cat([vb, va], 1)])).mean(0)
    ga, gb = (torch.sigmoid(joint * v).reshape(1, 6, 1, 1) for v in (va, vb))
    assert_close(interaction(Features(a), Features(b)).map, a + 0.5 * ga * a - 0.25 * gb * b)


@torch.no_grad()
def test_no_result_depends_on_the_other_rows_or_their_order():
    model = interacting()
    images, partners = images_for(model, 6).chunk(2)
    for module, inputs in (model.deploy(), [images]), (model.deploy_pair(), [images, partners]):
        together = module(*inputs)
        for rows in [2, 0, 1], [1]:
            apart = module(*(side[rows] for side in inputs))
            assert_close(apart, {name: values[rows] for name, values in together.items()})


@torch.no_grad()
def test_the_heat_map_averages_to_the_predicted_classs_logit():
    model = interacting()
    outputs = model.deploy()(images_for(model, 3))
    best, classes = outputs["logits"].max(1)
    assert_close(outputs["heatmap"].mean((1, 2)), best - model.head.bias[classes])


@pytest.mark.parametrize(
    ("sizes", "batch_size", "classes"),
    [([6] * 10, 8, 4), ([5, 5, 5], 16, 3), ([40, 1, 2, 7], 5, 2), ([1, 1], 4, 2)],
)
def test_each_photo_of_a_batch_is_in_one_positive_and_one_negative_pair(sizes, batch_size, classes):
    model = build("pci", classes=len(sizes), batch_size=batch_size)
    labels = np.repeat(range(len(sizes)), sizes)
    positive, negative, rows = partner_rows(2 * classes, torch.device("cpu")).numpy()
    for partner in positive, negative:
        assert (partner != rows).all()
        assert (partner[partner] == rows).all()
    for seed in range(3):
        batches = np.array(model.batches(labels.tolist(), np.random.default_rng(seed)))
        assert batches.shape == (math.ceil(len(labels) / (2 * classes)), 2 * classes)
        for batch in batches:
            drawn = labels[batch]
            assert len(set(drawn)) == classes
            assert (drawn[positive] == drawn).all()
            assert (drawn[negative] != drawn).all()
            assert ((batch[positive] == batch) == (np.array(sizes)[drawn] == 1)).all()


def test_an_epoch_shows_nearly_every_photo_and_its_pairs_follow_the_seed():
    model = build("pci", classes=30)
    labels = np.repeat(range(30), range(20, 50)).tolist()
    first, again, second = (model.batches(labels, np.random.default_rng(s)) for s in (0, 0, 1))
    assert first == again != second
    shown = Counter(np.ravel(first))
    assert len(shown) > 0.97 * len(labels)
    assert max(shown.values()) <= 2


def test_the_contrastive_loss_has_its_known_values():
    equal = torch.full((8,), 0.3)
    assert contrastive_loss(equal, equal, 0.5).item() == pytest.approx(math.log(9))
    apart = contrastive_loss(torch.ones(2), torch.zeros(2), 0.5)
    assert apart.item() == pytest.approx(0.23954, abs=1e-5)


@torch.no_grad()
def test_the_loss_covers_each_photo_in_three_roles_and_contrasts_the_mixed_pairs():
    model = interacting(contrast_weight=3, temperature=0.02)
    batch = batch_for(model, [2, 2, 0, 0, 3, 3])
    maps = model.backbone.up_to(MIDDLE, batch.images).map

    def embed(own, partner):
        mixed = model.interaction(Features(maps[own]), Features(maps[partner]))
        return model.backbone.pool(model.backbone.onward(MIDDLE, mixed))

    a, b, next_a = [0, 2, 4], [1, 3, 5], [2, 4, 0]
    roles = [(a, b), (b, a), (b, next_a), (next_a, b), (a, a), (b, b)]
    vectors = [embed(*role) for role in roles]
    labels = torch.cat([batch.labels[own] for own, _ in roles])
    classification = model.cross_entropy(model.head(torch.cat(vectors)), labels)
    cosines = F.cosine_similarity(*vectors[:2]), F.cosine_similarity(*vectors[2:4])
    contrast = contrastive_loss(*cosines, 0.02)
    expected = {"classification": classification, "contrast": contrast}
    assert_close(model.losses(batch), expected | {"loss": classification + 3 * contrast})


@every_family
def test_every_weight_gets_a_gradient_under_autocast(backbone):
    model = interacting(backbone).train().to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.losses(batch_for(model, [0, 0, 1, 1]))["loss"]
    loss.backward()
    for name, weight in model.named_parameters():
        assert weight.grad.isfinite().all(), name
    assert all(weight.grad.any() for weight in model.interaction.parameters())


def test_a_batch_too_small_for_two_pairs_is_refused_and_leaves_no_run(birds, tmp_path):
    with pytest.raises(SettingsError, match="--batch-size 4"):
        train(tiny_request("pci", birds, tmp_path / "run", changes={"batch_size": 3}))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_each_slice_of_pcis_batch_has_pairs_of_several_classes(count):
    labels = [0, 0, 1, 1, 2, 2]
    slices = build("pci").slices(list(range(6)), count)
    assert len(slices) == count
    assert {index for part in slices for index in part} == set(range(6))
    for part in slices:
        first, second = ([labels[index] for index in part[side::2]] for side in (0, 1))
        assert first == second
        assert len(set(first)) == len(first) > 1
