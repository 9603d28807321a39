"""Which `resize` a run gets. Random weights from a file stand in for pretrained ones."""

import pytest

from fgvc_train.backbones import create_backbone
from fgvc_train.run.tensors import save_tensors
from fgvc_train.training import train
from tests.support import tiny_request, write_photos


@pytest.fixture
def run_with(tmp_path):
    paths = [f"{label}/{number}.png" for label in "ab" for number in range(4)]

    def run(backbone, size=(40, 30), pretrained=True, **changes):
        save_tensors(
            start := tmp_path / "start.safetensors",
            create_backbone(backbone, 160).network.state_dict(),
        )
        photos, weights = write_photos(tmp_path / "photos", *paths, size=size), str(start)
        fields = {"backbone": backbone, "size": 64, "changes": {"epochs": 1} | changes}
        fields |= {"weights": weights} if pretrained else {}
        return train(tiny_request("baseline", photos, tmp_path / "run", **fields))

    return run


@pytest.mark.parametrize(
    ("backbone", "pretrained", "resize"),
    [("test_vit", True, "zoom"), ("test_vit", False, "crop"), ("test_convnext", True, "crop")],
)
def test_a_run_zooms_if_its_backbone_can_find_subjects(run_with, backbone, pretrained, resize):
    run = run_with(backbone, pretrained=pretrained)
    assert run.config.recipe.resize == resize
    assert (run.folder / "small").is_dir() == (resize == "zoom")


def test_a_zoom_that_will_not_find_subjects_is_warned_of(run_with, caplog):
    run_with("test_convnext", resize="zoom")
    assert "Only a pretrained ViT" in caplog.text


@pytest.mark.parametrize(("size", "warns"), [((40, 30), False), ((120, 20), True)])
def test_a_crop_that_cuts_off_much_is_warned_of(run_with, caplog, size, warns):
    run_with("test_resnet", size)
    assert ("only the central square" in caplog.text) == warns
