import pytest

from fgvc_train.config.auto import auto_backbone, auto_lengths
from fgvc_train.config.recipe import Recipe
from fgvc_train.errors import SettingsError
from fgvc_train.training import train
from tests.support import build, tiny_request


def test_rate_schedules():
    stepped = Recipe(epochs=180, lr=1, lr_steps=(1 / 3, 2 / 3))
    assert [stepped.lr_factor(epoch / 180) for epoch in (59, 60, 120)] == pytest.approx(
        [1, 0.1, 0.01]
    )
    cosine = Recipe(epochs=1, lr=1, warmup=0.2)
    assert [cosine.lr_factor(at) for at in (0.1, 0.2, 0.6, 1)] == pytest.approx([0.5, 1, 0.5, 0])


def test_the_defaults_suit_the_machine_and_yield_to_what_is_given():
    assert auto_backbone(None, on_gpu=False) == ("vit_small_patch14_dinov2.lvd142m", 224)
    assert auto_backbone(256, on_gpu=True) == ("convnext_tiny.fb_in22k", 256)
    recipe = build("dcl").config.recipe
    epochs = {
        (photos, on_gpu): auto_lengths(recipe, (), photos, True, on_gpu).epochs
        for photos in (810, 20_000)
        for on_gpu in (False, True)
    }
    assert [*epochs.values()] == [4, 30, 1, 30]
    assert auto_lengths(recipe, (), 810, True, False).warm_start
    assert auto_lengths(recipe, ("epochs",), 810, True, False).epochs == 30


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"changes": {"tile": 2}}, "Its settings are: tiles"),
        ({"changes": {"epochs": 0}}, "epochs"),
        ({"changes": {"zoom": [1.2, 0.7]}}, "zoom"),
        ({"changes": {"lr_steps": [60, 120]}}, "lr_steps"),
        ({"size": 200}, "multiple of 32"),
        ({"size": 0}, "size"),
        ({"accumulate": 5}, "lower --accumulate"),
    ],
)
def test_bad_settings_are_named_and_leave_no_folder(birds, tmp_path, fields, message):
    with pytest.raises(SettingsError, match=message):
        train(tiny_request("dcl", birds, tmp_path / "run", **fields))
    assert not (tmp_path / "run").exists()
