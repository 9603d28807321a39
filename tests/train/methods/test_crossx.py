from copy import deepcopy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from fgvc_export.graph.modules import in_fp16, in_fp32
from fgvc_train.backbones import MIDDLE, MapShape
from fgvc_train.errors import SettingsError
from fgvc_train.methods.crossx import FoldedMerge, Merge, c3s_loss, cross_layer_loss
from tests.support import FAMILIES, batch_for, build, disturb, images_for

E1, E2 = [1.0, 0.0], [0.0, 1.0]


def force(gates, logit):
    for gate in gates:
        gate[2].weight.zero_()
        gate[2].bias.fill_(logit)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [([[E1, E2], [E1, E2]], 0), ([[E1, E1], [E1, E1]], 1), ([[E1, E1], [E2, E2]], 1.5)],
)
def test_c3s_wants_a_part_alike_across_images_and_unlike_the_other(parts, expected):
    assert c3s_loss(torch.tensor(parts)).item() == pytest.approx(expected)


def test_c3s_ignores_the_features_lengths_and_the_batchs_order():
    torch.manual_seed(0)
    parts = torch.randn(5, 3, 8)
    torch.testing.assert_close(c3s_loss(parts * (0.1 + 9 * torch.rand(5, 3, 1))), c3s_loss(parts))
    torch.testing.assert_close(c3s_loss(parts[[3, 0, 4, 1, 2]]), c3s_loss(parts))


@pytest.mark.parametrize(("parts", "expected"), [([[E1, E1]], 1), ([[[0.0, 0.0]] * 2] * 2, 2)])
def test_c3s_and_its_gradient_are_finite_for_one_image_and_for_zeros(parts, expected):
    parts = torch.tensor(parts, requires_grad=True)
    loss = c3s_loss(parts)
    loss.backward()
    assert loss.item() == pytest.approx(expected)
    assert parts.grad.isfinite().all()


def test_the_cross_layer_loss_runs_from_the_last_stage_and_trains_it_too():
    even = torch.tensor([[0.5, 0.5]] * 3).log().requires_grad_()
    skewed = torch.tensor([[0.25, 0.75]] * 3).log()
    assert cross_layer_loss(skewed, [skewed, skewed]).item() == pytest.approx(0, abs=1e-7)
    loss = cross_layer_loss(even, [skewed, even.detach()])
    assert loss.item() == pytest.approx(0.14384, abs=1e-5)
    loss.backward()
    assert even.grad.abs().min() > 0.01


@pytest.mark.parametrize("backbone", ["test_resnet", "resnet18", "seresnet18", "resnet26"])
@torch.no_grad()
def test_on_a_resnet_open_gates_give_the_blocks_output_and_shut_ones_its_shortcut(backbone):
    model = disturb(build("crossx", backbone, size=64))
    images = images_for(model, 2)
    plain = model.backbone.up_to(MIDDLE, images), model.backbone(images)
    all_gates = model.branches.middle_gates, model.branches.last_gates
    for gates, end, output in zip(all_gates, model.backbone.stage_ends(images), plain, strict=True):
        assert not torch.allclose(gates(end)[0].map, gates(end)[1].map)
        for logit, expected in (100, output.map), (-100, end.residual.shortcut.relu()):
            force(gates, logit)
            for part in gates(end):
                torch.testing.assert_close(part.map, expected)


@pytest.mark.parametrize("backbone", FAMILIES[1:])
@torch.no_grad()
def test_on_other_backbones_half_open_gates_give_the_pretrained_vector(backbone):
    model = disturb(build("crossx", backbone))
    images = images_for(model, 2)
    force(model.branches.last_gates, 0)
    plain = model.backbone.pool(model.backbone(images))
    last_parts = model(images)["embedding"][:, : 2 * model.backbone.width]
    torch.testing.assert_close(last_parts, plain.repeat(1, 2))


@torch.no_grad()
def test_huge_values_midway_through_a_convnext_do_not_reach_the_logits():
    model = disturb(build("crossx", "test_convnext"))
    images = images_for(model, 2)
    before = model(images)["middle_logits"]
    model.backbone.front_layers[-1].register_forward_hook(lambda _, __, output: 1000 * output)
    torch.testing.assert_close(model(images)["middle_logits"], before, atol=1e-3, rtol=0)


@pytest.mark.parametrize("sides", [(28, 14), (7, 4), (5, 5), (12, 3), (2, 1), (1, 1)])
@torch.no_grad()
def test_the_folded_merge_is_exact_for_any_map_size_and_ratio(sides):
    middle, last = MapShape(6, sides[0]), MapShape(10, sides[1])
    merge = disturb(Merge(middle, last)).to(memory_format=torch.channels_last)
    maps = [1 + torch.randn(3, channels, side, side) for channels, side in (middle, last)]
    torch.testing.assert_close(FoldedMerge(merge)(*maps), merge(*maps), atol=1e-5, rtol=0)


@torch.no_grad()
def test_folding_brings_resnet50_from_32_gmac_to_about_the_backbones_own():
    model = build("crossx", "resnet50", size=448, classes=200).eval()

    def gmac(module):
        with FlopCounterMode(display=False) as counter:
            module(torch.empty(1, 3, 448, 448, device="meta"))
        return counter.get_total_flops() / 2e9

    model.to("meta")
    assert gmac(model) == pytest.approx(32, abs=0.1)
    assert gmac(model.backbone) < gmac(model.deploy()) < 16.5


@pytest.mark.parametrize(
    ("changes", "branches"),
    [
        ({"parts": 3}, ["last", "middle", "merged"]),
        ({"merge": False, "middle_pool": "mean"}, ["last", "middle"]),
    ],
)
@torch.no_grad()
def test_the_shipped_prediction_is_the_sum_of_the_heads_over_the_embedding(changes, branches):
    model = disturb(build("crossx", **changes))
    images = images_for(model, 2)
    outputs, shipped = model(images), model.deploy()(images)
    assert list(outputs)[2:] == [f"{branch}_logits" for branch in branches]
    total = sum(outputs[f"{branch}_logits"] for branch in branches)
    torch.testing.assert_close(shipped["logits"], total, atol=1e-4, rtol=0)
    heads = model.branches.heads.values()
    weight = torch.cat([head.weight for head in heads], dim=1)
    from_embedding = shipped["embedding"] @ weight.T + sum(head.bias for head in heads)
    torch.testing.assert_close(from_embedding, total, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("pool", "reduce"), [("max", torch.amax), ("mean", torch.mean)])
@torch.no_grad()
def test_the_middle_stage_is_pooled_as_set(pool, reduce):
    model = disturb(build("crossx", middle_pool=pool))
    images = images_for(model, 2)
    force(model.branches.middle_gates, 100)
    parts = model.branches(model.backbone, images).parts["middle"]
    torch.testing.assert_close(
        parts[:, 1], reduce(model.backbone.up_to(MIDDLE, images).map, (2, 3))
    )


@torch.no_grad()
def test_the_heat_map_averages_to_the_last_heads_vote_for_the_predicted_class():
    model = disturb(build("crossx"))
    images = images_for(model, 3)
    shipped = model.deploy()(images)
    votes = model(images)["last_logits"] - model.branches.heads["last"].bias
    assert shipped["heatmap"].shape == (3, 4, 4)
    expected = votes[range(3), shipped["logits"].argmax(1)]
    torch.testing.assert_close(shipped["heatmap"].mean((1, 2)), expected)


def test_the_loss_weighs_each_term_by_its_setting():
    weights = {"last_c3s": 2, "middle_c3s": 3, "merged_c3s": 5, "cross_layer": 7}
    model = disturb(build("crossx", **{f"{name}_weight": w for name, w in weights.items()}))
    batch = batch_for(model, [0, 1, 2])
    terms, outputs = model.losses(batch), model(batch.images)
    classification = model.cross_entropy(outputs["logits"], batch.labels)
    students = [outputs["middle_logits"], outputs["merged_logits"]]
    torch.testing.assert_close(
        terms["cross_layer"], cross_layer_loss(outputs["last_logits"], students)
    )
    weighted = sum(weight * terms[name] for name, weight in weights.items())
    torch.testing.assert_close(terms["loss"], classification + weighted)


@pytest.mark.parametrize("backbone", FAMILIES)
def test_every_weight_gets_a_finite_gradient_under_autocast(backbone):
    model = disturb(build("crossx", backbone)).train().to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.losses(batch_for(model, [0, 1]))["loss"]
    loss.backward()
    for name, weight in model.named_parameters():
        assert weight.grad.isfinite().all(), name


@torch.no_grad()
def test_in_fp16_no_map_is_converted_and_the_logits_hold():
    model = disturb(build("crossx"))
    images, converted = images_for(model, 2), []
    before = deepcopy(model.state_dict())

    class Conversions(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten._to_copy.default and args[0].ndim == 4:
                converted.append(args[0].shape)
            return operator(*args, **kwargs or {})

    halved = in_fp16(in_fp32(model.deploy(), (images,)))
    with Conversions():
        outputs = halved(images)
    assert converted == [images.shape]
    assert {values.dtype for values in outputs.values()} == {torch.float32}
    torch.testing.assert_close(outputs["logits"], model(images)["logits"], atol=0.03, rtol=0.01)
    torch.testing.assert_close(model.state_dict(), before)


def test_a_single_part_is_refused():
    with pytest.raises(SettingsError, match="parts"):
        build("crossx", parts=1)
