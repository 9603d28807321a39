import json

import numpy as np
import onnx
import pytest
import torch

import fgvc
from fgvc.bundle.probes import probe_images
from fgvc_train.backbones import MapShape
from fgvc_train.engine.schedule import create_optimizer, plan
from fgvc_train.errors import SettingsError
from fgvc_train.methods.racnn.method import ranking_loss
from fgvc_train.methods.racnn.network import Scales
from fgvc_train.methods.racnn.proposal import ProposalNet
from fgvc_train.methods.racnn.zoom import Zoom, mask_slopes
from tests.support import FAMILIES, SIZE, batch_for, build, disturb, images_for, photos_in

CENTRAL = torch.tensor([[0.5, 0.5, 0.25]])
PROPOSALS = {"scale2.proposal", "scale3.proposal"}
CLASSIFIERS = {"backbone", "scale2.backbone", "scale3.backbone", "heads.0", "heads.1", "heads.2"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def phase_of(model, name):
    return next(phase for phase in model.phases() if phase.name == name)


def ramp(side):
    """Each pixel's own x and y, as two channels."""
    steps = (torch.arange(side) + 0.5) / side
    return torch.stack([steps.expand(side, -1), steps[:, None].expand(-1, side)])[None]


def spots(count, side=7):
    """Noisy maps with one marked cell each, and where that cell is."""
    marked = torch.eye(side**2)[torch.randint(side**2, (count,))].reshape(count, side, side)
    return torch.rand(count, 16, side, side) + 3 * marked[:, None], marked


@pytest.mark.parametrize("side", [1, 4, 7, 14, 16])
def test_a_fresh_proposal_net_gives_the_central_square(side):
    squares = ProposalNet(MapShape(8, side), 1 / 3)(torch.randn(2, 8, side, side))
    torch.testing.assert_close(squares, CENTRAL.expand(2, 3))


@pytest.mark.parametrize("limit", [1 / 3, 1 / 2])
@torch.no_grad()
def test_any_square_lies_inside_its_parent_and_within_the_size_limits(limit):
    net = ProposalNet(MapShape(8, 7), limit)
    for weight in net.parameters():
        weight.normal_()
    centre, half_side = net(torch.randn(200, 8, 7, 7)).split([2, 1], dim=1)
    assert half_side.min() == pytest.approx(1 / 6)
    assert half_side.max() == pytest.approx(limit)
    assert (centre - half_side).min() == pytest.approx(0, abs=1e-6)
    assert (centre + half_side).max() == pytest.approx(1)


def test_the_target_is_on_the_peak_but_inside_the_image_and_central_on_a_flat_map():
    activation = torch.full((4, 8, 8), -2.0)
    activation[0, 2, 5] = activation[1, 7, 0] = 1
    activation[2, 1:3, 5:7] = 1
    centres = ProposalNet(MapShape(8, 8), 1 / 3).target(activation)[:, :2]
    expected = torch.tensor([[5.5, 2.5], [2, 6], [6, 2], [4, 4]]) / 8
    torch.testing.assert_close(centres, expected, atol=0.15 / 8, rtol=0)


def test_up_to_half_a_cell_of_an_offset_common_to_the_batch_is_taken_back():
    activation = torch.zeros(2, 8, 8)
    activation[0, 5, 3] = activation[1, 5, 5] = 1
    expected = torch.tensor([[3 / 8, 5 / 8, 0.25], [5 / 8, 5 / 8, 0.25]])
    torch.testing.assert_close(ProposalNet(MapShape(8, 8), 1 / 3).target(activation), expected)


def test_a_proposal_net_learns_to_find_the_subject_in_twenty_steps():
    net = ProposalNet(MapShape(16, 7), 1 / 3)
    optimizer = torch.optim.Adam(net.parameters(), 3e-4)

    def error(count):
        maps, marked = spots(count)
        return (net(maps) - net.target(marked)).abs().mean()

    before = error(100)
    for _ in range(20):
        error(16).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert error(100) < before / 3


@pytest.mark.parametrize("gradient", ["sampler", "mask"])
def test_the_central_square_is_the_central_pixels(gradient):
    image = torch.rand(1, 3, 448, 448)
    zoomed = Zoom(224, gradient)(image, CENTRAL.clone().requires_grad_())
    torch.testing.assert_close(zoomed, image[..., 112:336, 112:336], atol=1e-4, rtol=0)


def test_two_zooms_show_exactly_the_boxes_that_are_reported():
    squares = [torch.tensor([[0.7, 0.4, 0.25]]), torch.tensor([[0.25, 0.6, 0.2]])]
    boxes = Scales(None, [], squares).boxes()[0]
    expected = torch.tensor([[0.45, 0.15, 0.95, 0.65], [0.475, 0.35, 0.675, 0.55]])
    torch.testing.assert_close(boxes, expected)

    image = ramp(64)
    for square, box in zip(squares, boxes, strict=True):
        image = Zoom(32, "sampler")(image, square)
        start, end = box.reshape(2, 2, 1, 1)
        torch.testing.assert_close(image, start + (end - start) * ramp(32))


def test_the_samplers_gradient_is_the_true_one_and_spares_the_parent_image():
    image, square = ramp(64).requires_grad_(), CENTRAL.clone().requires_grad_()
    Zoom(32, "sampler")(image, square)[0, 0, :, 16:].mean().backward()  # x + half_side / 2
    torch.testing.assert_close(square.grad, torch.tensor([[1, 0, 0.5]]))
    assert image.grad is None


def test_the_mask_rises_with_x_at_its_right_edge_and_never_falls_with_its_size():
    half_side = torch.tensor(112.0)
    edges = mask_slopes(torch.tensor([[-112.0, 0], [112, 0]]), half_side)
    assert edges[:, 0].tolist() == pytest.approx([-0.0124, 0.0124], abs=5e-5)
    assert (mask_slopes(600 * torch.rand(1000, 2) - 300, half_side)[:, 2] >= 0).all()


def test_the_masks_slopes_are_those_of_the_papers_formula():
    points = 200 * torch.rand(50, 2)

    def mask(square):
        low, high = points - square[:2] + square[2], points - square[:2] - square[2]
        return (torch.sigmoid(0.05 * low) - torch.sigmoid(0.05 * high)).prod(1)

    square = torch.tensor([90.0, 120.0, 60.0])
    expected = torch.autograd.functional.jacobian(mask, square)
    torch.testing.assert_close(mask_slopes(points - square[:2], square[2]), expected)


def test_the_mask_draws_a_square_towards_large_gradients_of_either_sign():
    squares, gradient = CENTRAL.repeat(4, 1).requires_grad_(), torch.zeros(4, 3, 224, 224)
    gradient[0, :, :, -8:] = -1e-6  # right edge
    gradient[1, :, :8] = 5  # top edge
    gradient[2, :, 104:120, 104:120] = 1  # middle
    Zoom(224, "mask")(torch.rand(4, 3, 448, 448), squares).backward(gradient)

    right, top, middle, nowhere = -squares.grad
    assert right[0] > 0.1
    assert right[2] > 0
    torch.testing.assert_close(top, torch.tensor([0, -right[0], right[2]]))
    assert middle[2] < 0
    assert not nowhere.any()


@pytest.mark.parametrize(
    ("probabilities", "expected"), [((0.2, 0.3, 0.4), 0), ((0.3,) * 3, 0.1), ((0.5, 0.4, 0.3), 0.3)]
)
def test_the_ranking_loss(probabilities, expected):
    assert ranking_loss(torch.tensor([probabilities] * 2), 0.05) == pytest.approx(expected)


def test_the_ranking_loss_only_ever_raises_the_finer_scale():
    probabilities = torch.tensor([[0.5, 0.4, 0.3]], requires_grad=True)
    ranking_loss(probabilities, 0.05).backward()
    assert probabilities.grad.tolist() == [[0, -1, -1]]


@pytest.mark.parametrize("backbone", FAMILIES)
@pytest.mark.parametrize(
    ("name", "gradient", "trained"),
    [
        ("scale 1", "sampler", {"backbone", "heads.0"}),
        ("proposals", "sampler", PROPOSALS),
        ("classification", "sampler", CLASSIFIERS),
        ("ranking", "sampler", PROPOSALS),
        ("ranking", "mask", PROPOSALS),
    ],
)
def test_a_step_changes_its_own_networks_and_nothing_else(backbone, name, gradient, trained):
    model = disturb(build("racnn", backbone, gradient=gradient, margin=0.9, weight_decay=0))
    model.to(memory_format=torch.channels_last).requires_grad_(False)
    before = {key: values.clone() for key, values in model.state_dict().items()}
    phase = phase_of(model, name)
    for module in phase.modules:
        module.train().requires_grad_(True)
    with torch.autocast("cpu", torch.bfloat16):
        losses = phase.losses(batch_for(model, [0, 1, 2]))
    losses["loss"].backward()
    create_optimizer(phase, model.config.recipe).step()

    changed = {
        ".".join(key.split(".")[:2]).removesuffix(".network")
        for key, values in model.state_dict().items()
        if not torch.equal(values, before[key])
    }
    assert changed == trained
    assert all(value.isfinite() for value in losses.values())


def test_the_paper_recipe_has_its_phases_for_their_epochs():
    model = build("racnn", recipe="paper")
    steps = plan(model.phases(), model.config.recipe.epochs * 1000)
    starts = [(s.phase.name, round(i / 1000)) for i, s in enumerate(steps) if s.begins_phase]
    rounds = [[("classification", start), ("ranking", start + 3)] for start in range(35, 75, 4)]
    assert starts == [("scale 1", 0), ("proposals", 30), *(p for pair in rounds for p in pair)]
    assert [phase.adam_lr for phase in model.phases()[:4]] == [None, 1e-4, None, 1e-5]


@torch.no_grad()
def test_the_zoomed_scales_start_as_copies_of_the_first():
    model = disturb(build("racnn"))
    phase_of(model, "proposals").prepare(None)
    images = images_for(model, 2)
    outputs = model(images)
    for scale, stage in enumerate(model.zoom_stages, 2):
        images = stage.zoom(images, stage.proposal(model.backbone(images).map))
        expected = model.heads[0](model.backbone.pool(model.backbone(images)))
        torch.testing.assert_close(outputs[f"scale{scale}_logits"], expected)


def test_the_scales_that_have_learnt_vote_until_the_fusion_head_is_fitted(run_of):
    model = disturb(build("racnn"))
    images = images_for(model, 2)
    for name, voting in ("scale 1", "1"), ("proposals", "1"), ("classification", "123"):
        phase_of(model, name).prepare(None)
        outputs = model(images)
        votes = [outputs[f"scale{scale}_logits"] for scale in voting]
        torch.testing.assert_close(outputs["logits"], sum(votes) / len(votes))

    finished = run_of("racnn").load_model()
    outputs = finished(images)
    torch.testing.assert_close(outputs["logits"], finished.fusion(outputs["embedding"]))
    biases = torch.stack([head.bias for head in finished.heads])
    torch.testing.assert_close(finished.fusion.linear.bias, biases.mean(0))


def test_a_run_logs_its_squares_and_each_scales_accuracy(run_of):
    last = json.loads(run_of("racnn").history_file.read_text())[-1]
    assert {"val_top1", "val_scale1_top1", "val_scale2_top1", "val_scale3_top1"} <= last.keys()
    for scale in "scale2", "scale3":
        assert 1 / 6 < last[f"{scale}_half_side"] < 1 / 3
        assert 0 < last[f"{scale}_spread"] < 1 / 3


def test_one_file_gives_each_image_its_own_boxes_as_pytorch_does(run_of, bundle_of):
    model, folder = run_of("racnn").load_model(), bundle_of("racnn").folder
    boxes = fgvc.load(folder, runtime="cpu").runtime.run(probe_images(3, SIZE, SIZE))["boxes"]

    np.testing.assert_allclose(boxes, model(images_for(model, 3))["boxes"], atol=1e-5)
    assert (np.abs(boxes - np.roll(boxes, 1, axis=0)).max(2) > 1e-4).all()
    operators = [node.op_type for node in onnx.load(folder / "model.onnx").graph.node]
    assert operators.count("GridSample") == 2
    assert not {"If", "Loop", "NonZero", "AffineGrid", "Resize"} & set(operators)


def test_an_answer_names_two_boxes_one_inside_the_other(bundle_of, birds):
    classifier = fgvc.load(bundle_of("racnn").folder, runtime="cpu")
    outer, inner = classifier.classify(photos_in(birds)[0]).regions
    assert (outer.name, inner.name) == ("scale2", "scale3")
    for axis in 0, 1:
        assert outer.box[axis] <= inner.box[axis] < inner.box[axis + 2] <= outer.box[axis + 2]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"backbone": "test_vit", "size": 80}, "--size 96"),
        ({"max_half_side": 0.6}, "max_half_side"),
        ({"gradient": "slices"}, "'sampler' or 'mask'"),
        ({"rounds": 0}, "rounds"),
    ],
)
def test_what_does_not_fit_is_refused(changes, complaint):
    with pytest.raises(SettingsError, match=complaint):
        build("racnn", **changes)
