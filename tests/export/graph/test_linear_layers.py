import pytest
import torch

from fgvc.bundle.probes import probe_images
from fgvc_export.graph.linear_layers import balance, rounded
from fgvc_export.graph.modules import FromPixels, in_fp32, reducible_backbones
from fgvc_export.graph.writers import example_inputs
from tests.support import SIZE, build, disturb


def test_balancing_evens_out_a_vits_channels_and_changes_no_output():
    model, pixels = (
        disturb(build("baseline", "test_vit")),
        torch.from_numpy(probe_images(4, SIZE, SIZE)),
    )
    module = in_fp32(FromPixels(model.normalise, model.deploy()), example_inputs(1, SIZE))
    (backbone,) = reducible_backbones(module)
    block, largest = backbone.network.blocks[-1], []
    block.norm2.weight[0] *= 100
    block.mlp.fc1.weight[:, 0] /= 100
    block.mlp.fc1.register_forward_pre_hook(lambda _, x: largest.append(x[0].abs().amax((0, 1))))
    expected = module(pixels)
    balance([backbone], lambda: module(pixels))
    torch.testing.assert_close(module(pixels), expected, atol=1e-3, rtol=1e-3)
    before, after = (values.max() / values.median() for values in (largest[0], largest[-1]))
    assert before > 30 > 5 > after


@pytest.mark.parametrize("steps", [64, 127])
def test_rounding_stays_on_the_quantisers_grid_and_beats_the_nearest_step_on_new_inputs(steps):
    torch.manual_seed(0)
    weight = torch.randn(20, 100)
    weight[0] = 0
    seen, new = torch.randn(2, 2000, 100) * torch.logspace(0, -2, 100) @ torch.randn(100, 100)
    result = rounded(weight, seen.T @ seen, steps)
    assert not result[0].any()
    weight, result = weight[1:], result[1:]
    step = weight.abs().amax(1, keepdim=True) / steps
    torch.testing.assert_close(result.abs().amax(1), weight.abs().amax(1))
    torch.testing.assert_close(result / step, (result / step).round(), atol=1e-3, rtol=0)
    ours, nearest = (
        (new @ (w - weight).T).norm() for w in (result, (weight / step).round() * step)
    )
    assert ours < 0.7 * nearest
