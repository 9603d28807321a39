"""Deep LAC's arithmetic: the valve, mutual information, the search, templates and boxes."""

from math import log, nan

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from fgvc.images import decode
from fgvc_train.data.augment import plain_view, random_view
from fgvc_train.methods.deeplac.geometry import into_photo, into_view, move_table, moved, upright
from fgvc_train.methods.deeplac.localiser import localisation_loss
from fgvc_train.methods.deeplac.search import MutualInformation, standardise
from fgvc_train.methods.deeplac.targets import object_and_detail
from fgvc_train.methods.deeplac.templates import choose_templates
from fgvc_train.methods.deeplac.valve import alignment_energy, valve
from tests.support import SIZE, build

BOXES = torch.tensor([[[0.3, 0.35, 0.7, 0.65], [0.25, 0.2, 0.6, 0.7]]])
SPLIT = (torch.arange(16) >= 8).float().expand(16, 16)  # 0 on the left, 1 on the right


@pytest.fixture
def model():
    return build("deeplac", recipe="paper").eval()


def texture():
    torch.manual_seed(2)
    return F.interpolate(torch.randn(1, 3, 16, 16), SIZE, mode="bicubic")


@pytest.mark.parametrize(("shift", "slope"), [(1.0, 0.0030327), (0.0, 0.0)])
def test_the_valve_changes_no_pixel_and_passes_the_papers_gradient(shift, slope):
    box = torch.tensor([[[-2.0, -2.0, 2.0, 2.0]]], requires_grad=True)  # sigma = 1
    energy = alignment_energy(box, torch.tensor([[[shift, 0]]]), torch.tensor([[0.3]]), 0.01)[0]
    expected = torch.tensor([[[slope, 0, slope, 0]]])
    torch.testing.assert_close(
        torch.autograd.grad(energy, box, retain_graph=True)[0], expected, atol=1e-7, rtol=0
    )
    crop = texture()
    passed = valve(crop, energy)
    assert torch.equal(passed, crop)
    passed[0, 1, 2, 3].backward()
    torch.testing.assert_close(box.grad, expected * crop[0, 1, 2, 3] / energy.detach())


def test_a_flat_image_keeps_its_boxes_with_a_positive_energy_and_a_clear_margin(model):
    for table in model.search.templates:
        table.rows = torch.rand(6, 256)
    poses, information, margin = model.search(torch.full((1, 3, SIZE, SIZE), 0.7), BOXES)
    assert torch.equal(torch.cat(poses, -1), torch.cat(upright(BOXES), -1))
    assert (alignment_energy(BOXES, poses.centre, information, 0.01) >= 0.01).all()
    torch.testing.assert_close(margin, torch.full((1, 2), 0.01), atol=1e-4, rtol=0)


def test_a_split_patch_tells_all_about_itself_and_its_negative_and_nothing_about_its_transpose():
    others = torch.stack([SPLIT, 1 - SPLIT, SPLIT.T]).flatten(1)
    information = MutualInformation()(SPLIT.reshape(1, 1, -1), others)
    torch.testing.assert_close(information, torch.tensor([[[log(2), log(2), 0]]]))


def test_every_joint_histogram_sums_to_one():
    torch.manual_seed(0)
    mutual = MutualInformation()
    joint = mutual.joint(mutual.encode(torch.rand(2, 3, 64)), mutual.encode(torch.rand(5, 64)))
    torch.testing.assert_close(joint.sum(2), torch.ones(2, 3, 5))


def test_the_matrix_form_equals_counting():
    torch.manual_seed(0)
    patches, templates = torch.randint(8, (3, 100)), torch.randint(8, (4, 100))
    information = MutualInformation()(patches.unsqueeze(0) / 7, templates / 7)[0]
    for row, column in np.ndindex(3, 4):
        joint = np.zeros((8, 8))
        for first, second in zip(patches[row], templates[column], strict=True):
            joint[first, second] += 1 / 100
        independent, seen = np.outer(joint.sum(1), joint.sum(0)), joint > 0
        counted = (joint[seen] * np.log(joint[seen] / independent[seen])).sum()
        assert information[row, column].item() == pytest.approx(counted, abs=1e-5)


@pytest.mark.parametrize("rows", [(0, 188), (5, 31), (100, 143)])
def test_the_search_finds_the_pose_at_which_a_template_was_cut(model, rows):
    search, image = model.search, texture()
    planted = moved(BOXES, move_table()[list(rows)].unsqueeze(0))
    patches = search.patches(search.grey(image), planted)[0]
    for table, patch in zip(search.templates, patches, strict=True):
        table.rows = torch.stack([torch.rand(256), patch])
    poses, _, margin = search(image, BOXES)
    assert torch.equal(torch.cat(poses, -1), torch.cat(planted, -1))
    assert (margin > 0.1).all()


def test_a_crop_is_its_box_and_turns_with_its_pose(model):
    image, box = texture(), torch.tensor([0.25, 0.5, 0.75, 1]).expand(1, 2, 4)
    moves = torch.tensor([[[0, 0, 1, 0], [0, 0, 1, torch.pi / 2]]])
    plain, turned = model.readers.crops(image, moved(box, moves))
    torch.testing.assert_close(plain, image[..., 64:, 32:96], atol=1e-4, rtol=0)
    torch.testing.assert_close(turned, plain.rot90(1, (2, 3)), atol=1e-4, rtol=0)


def test_templates_are_a_blend_of_each_kind_and_its_mirror_image():
    torch.manual_seed(0)
    kinds = torch.rand(3, 256)
    crops = (kinds.repeat(8, 1) + 0.03 * torch.randn(24, 256)).clamp(0, 1)
    chosen, mirrored = choose_templates(crops, clusters=3, seed=0).chunk(2)
    assert sorted(torch.cdist(chosen, kinds).argmin(1).tolist()) == [0, 1, 2]
    nearest_crop = torch.cdist(chosen, standardise(crops)).amin(1)
    assert (torch.cdist(chosen, standardise(kinds)).amin(1) < nearest_crop / 2).all()
    assert torch.equal(mirrored.reshape(3, 16, 16), chosen.reshape(3, 16, 16).flip(2))
    assert len(choose_templates(crops, clusters=30, seed=0)) <= 12
    assert len(choose_templates(crops[:1], clusters=30, seed=0)) == 2


def test_flipping_mirrors_a_box_and_one_whose_centre_is_cut_off_is_not_learnt():
    boxes = torch.tensor([[[10, 20, 40, 60], [90, 0, 130, 50], [nan] * 4]])
    mirror = torch.tensor([[[-0.01, 0, 1], [0, 0.01, 0]]])
    targets = into_view(boxes, mirror)
    torch.testing.assert_close(targets[0, 0], torch.tensor([0.6, 0.2, 0.9, 0.6]))
    predicted = (targets.nan_to_num() + 0.1).requires_grad_()
    loss = localisation_loss(predicted, targets)
    assert loss.item() == pytest.approx(4 * 0.1**2 / 2)
    loss.backward()
    assert predicted.grad[0].count_nonzero(1).tolist() == [4, 0, 0]
    assert localisation_loss(predicted[:, 1:], targets[:, 1:]) == 0


def test_a_box_follows_its_pixels_through_the_augmentation_and_back():
    config, box = build("deeplac", rotation=0).config, torch.tensor([[[120.0, 70, 170, 130]]])
    photo = Image.new("RGB", (300, 200))
    photo.paste("red", (120, 70, 170, 130))
    views = [random_view(photo, None, config, np.random.default_rng(seed)) for seed in range(6)]
    for pixels, transform in [*views, plain_view(decode(photo, config.preprocessing.frame))]:
        rows, columns = np.nonzero(pixels[..., 0] > 160)
        drawn = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        transforms = torch.from_numpy(transform).unsqueeze(0) / torch.tensor([300, 200, 1])
        in_view = into_view(box, transforms)
        np.testing.assert_allclose(SIZE * in_view[0, 0].numpy(), drawn, atol=1.5)
    torch.testing.assert_close(into_photo(in_view, transforms), box)


def test_the_object_is_the_region_of_the_peak_and_the_detail_a_square_on_it():
    map_ = torch.full((10, 10), -5.0)
    map_[1:3, 2:8], map_[2, 6], map_[7:, :] = -1, 5, 4
    expected = torch.tensor([[0.2, 0.1, 0.8, 0.3], [0.5, 0.1, 0.8, 0.4]])
    torch.testing.assert_close(object_and_detail(map_), expected)
    assert object_and_detail(torch.zeros(10, 10))[0].tolist() == [0, 0, 1, 1]
