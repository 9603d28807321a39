"""What the defaults and `--recipe auto` choose. docs/training.md has the measurements behind it."""

from collections.abc import Collection
from typing import Any

from torch import nn

from fgvc_train.backbones import Backbone
from fgvc_train.config.recipe import Recipe
from fgvc_train.methods.base import Method

# For pretrained ConvNeXts and ViTs, which have no batch norm. Harder fine-tuning damages their
# features more than it improves them.
_LIGHT_TUNING = {
    "epochs": 10,
    "warm_start": True,
    "lr": 3e-5,
    "head_lr_factor": 3,
    "first_lr_factor": 0.1,
    "frozen": 0.5,
    "label_smoothing": 0,
}
# From this input size up, the whole photo fits in with enough detail, so its edges are kept.
_DETAILED = 336
# On a CPU, training sees about this many photos in all, but runs for at least one epoch.
_CPU_VIEWS = 3000
# In fewer epochs, a random head does not catch up with one that is fitted first.
_SHORT_EPOCHS = 10


def finds_subjects(backbone: Backbone, pretrained: bool) -> bool:
    """A convolutional network's last map is too coarse, and too alike everywhere, to zoom by."""
    return pretrained and backbone.has_class_attention


def auto_backbone(size: int | None, on_gpu: bool, zoomed: bool = False) -> tuple[str, int]:
    """An input that is `zoomed` in on the subject has the same detail in fewer pixels."""
    if size is None:
        size = (336 if on_gpu else 196) if zoomed else (448 if on_gpu else 224)
    # DINOv2's patches of 14 px must fill the input, and half of it for the methods that zoom.
    return "convnext_tiny.fb_in22k" if size % 28 else "vit_small_patch14_dinov2.lvd142m", size


def auto_settings(
    method: type[Method],
    backbone: Backbone,
    pretrained: bool,
    processes: int,
    resize: object = "crop",
) -> dict[str, Any]:
    """The recipe's fields and the method's settings."""
    recipe = Recipe(
        epochs=30,
        batch_size=16 * processes,
        optimizer="adamw",
        lr=2e-4,
        weight_decay=0.05,
        warmup=0.1,
        label_smoothing=0.1,
        resize="crop",
        zoom=(0.7, 1.15),
        rotation=10,
    )
    settings = {**recipe.model_dump(), **method.auto_changes}
    if pretrained and not any(isinstance(layer, nn.BatchNorm2d) for layer in backbone.modules()):
        settings |= {**_LIGHT_TUNING, **method.light_tuning_changes}
        if backbone.size >= _DETAILED:
            settings |= {"crop_fraction": 1, "zoom": (0.5, 1)}
    if resize == "zoom":
        settings |= {"resize": "zoom", "crop_fraction": 1, "zoom": (0.8, 1.2)}
    return settings


def auto_lengths(
    recipe: Recipe, given: Collection[str], photos: int, pretrained: bool, on_gpu: bool
) -> Recipe:
    """The choices that depend on the number of photos, except the fields in `given`."""
    epochs = recipe.epochs
    if not on_gpu and "epochs" not in given:
        epochs = max(1, min(epochs, round(_CPU_VIEWS / photos)))
    chosen = {
        "epochs": epochs,
        # Distillation keeps improving for longer than training on labels does.
        "first_stage_epochs": 3 * epochs if on_gpu or recipe.resize == "zoom" else epochs,
        "warm_start": recipe.warm_start or (pretrained and epochs < _SHORT_EPOCHS),
    }
    return recipe.model_copy(update={key: chosen[key] for key in chosen if key not in given})
