import pytest
import torch

from fgvc_train.backbones import create_backbone
from fgvc_train.errors import SettingsError
from fgvc_train.methods.branches import copy_weights, half_size_backbone
from tests.support import FAMILIES, SIZE, build, disturb


@pytest.mark.parametrize("backbone", FAMILIES)
@torch.no_grad()
def test_a_copy_has_the_sources_weights_at_half_the_size(backbone):
    model = disturb(build("baseline", backbone))
    half = half_size_backbone(model.config)
    copy_weights(model.backbone, half)

    map_ = half(torch.randn(1, 3, SIZE // 2, SIZE // 2)).map
    assert 2 * map_.shape[-1] == model.backbone.last_shape.side
    source = model.backbone.state_dict()
    for name, copied in half.state_dict().items():
        assert copied.data_ptr() != source[name].data_ptr()
        assert "pos_embed" in name or torch.equal(copied, source[name]), name


@torch.no_grad()
def test_a_vits_positions_keep_their_layout_and_the_class_token_its_own():
    source, target = create_backbone("test_vit", 128), create_backbone("test_vit", 64)
    source.network.pos_embed[0, 0] = -5
    source.network.pos_embed[0, 1:] = torch.arange(8.0).repeat(8)[:, None]  # each patch's column
    copy_weights(source, target)

    positions = target.network.pos_embed[0, :, 0]
    assert positions[0] == -5
    columns = torch.tensor([0.5, 2.5, 4.5, 6.5]).repeat(4)
    torch.testing.assert_close(positions[1:], columns, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("backbone", "size", "advised"),
    [("test_resnet", 127, 128), ("test_vit", 80, 96), ("test_convnext", 32, 64)],
)
def test_a_size_that_cannot_be_halved_is_refused_with_one_that_can(backbone, size, advised):
    config = build("baseline", backbone, size).config
    with pytest.raises(SettingsError, match=f"half of {size} px.*--size {advised}"):
        half_size_backbone(config)
    half_size_backbone(config.model_copy(update={"size": advised}))
