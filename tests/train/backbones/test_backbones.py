import pytest
import safetensors.torch
import timm
import torch

from fgvc_train.backbones import MIDDLE, Normalise, create_backbone
from fgvc_train.config.auto import auto_backbone
from fgvc_train.errors import SettingsError
from tests.support import FAMILIES, disturb


@pytest.mark.parametrize("name", [*FAMILIES, "resnet18", "test_efficientnet"])
@torch.no_grad()
def test_the_adapter_computes_what_timm_does(name):
    # Built with zeroed residual branches and changed later, as when a run is loaded.
    backbone = disturb(create_backbone(name, 96))
    images = torch.randn(2, 3, 96, 96)
    middle, last = backbone.up_to(MIDDLE, images), backbone(images)
    torch.testing.assert_close(backbone.pool(last), backbone.network(images))
    torch.testing.assert_close(backbone.onward(MIDDLE, middle).map, last.map)
    for features, shape in (middle, backbone.middle_shape), (last, backbone.last_shape):
        assert features.map.shape == (2, shape.channels, shape.side, shape.side)


@torch.no_grad()
def test_the_default_backbone_runs_at_its_size_and_at_half_of_it():
    backbone = create_backbone(*auto_backbone(None, on_gpu=False))  # DINOv2-S, random weights
    for network, size in (backbone, 224), (backbone.resized(112), 112):
        images = torch.randn(1, 3, size, size)
        last = network.eval()(images)
        assert last.map.shape == (1, 384, size // 14, size // 14)
        assert last.attention.shape == (1, size // 14, size // 14)
        torch.testing.assert_close(network.pool(last), network.network(images))


def test_a_resnets_middle_is_layer3():
    backbone = create_backbone("resnet18", 64)
    assert (backbone.middle_shape, backbone.last_shape) == ((256, 4), (512, 2))


def test_pixels_are_normalised_as_in_pretraining():
    normalise = Normalise(create_backbone("resnet18.tv_in1k", 32))
    values = normalise(torch.tensor([[[[255, 0, 255]]]], dtype=torch.uint8)).flatten()
    assert values.tolist() == pytest.approx([0.515 / 0.229, -0.456 / 0.224, 0.594 / 0.225])


def test_weights_come_from_a_file_with_any_classifier(tmp_path):
    source = timm.create_model("test_resnet")
    safetensors.torch.save_file(source.state_dict(), tmp_path / "weights.safetensors")
    backbone = create_backbone("test_resnet", 64, str(tmp_path / "weights.safetensors"))
    assert torch.equal(backbone.network.layer4[0].conv1.weight, source.layer4[0].conv1.weight)
    with pytest.raises(SettingsError, match="cannot be loaded"):
        create_backbone("test_convnext", 64, str(tmp_path / "weights.safetensors"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("resnett50", 64), "Did you mean resnet50"),
        (("test_vit", 100), "--size 96"),
        (("test_mambaout", 64), "cannot be a backbone"),
        (("test_resnet", 64, "absent.pth"), "does not exist"),
    ],
)
def test_a_backbone_that_cannot_be_used_says_what_can(arguments, message):
    with pytest.raises(SettingsError, match=message):
        create_backbone(*arguments)
