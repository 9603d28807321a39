"""From a request, as the command line makes it, to a finished run."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from fgvc.errors import invalid_fields
from fgvc.files import sha256
from fgvc.framing import Preprocessing
from fgvc_train.backbone import PRETRAINED, RANDOM, Backbone, create_backbone
from fgvc_train.config import RunConfig
from fgvc_train.data import PhotoSet, prepare_photos
from fgvc_train.device import Device, choose_device
from fgvc_train.errors import RunError, SettingsError
from fgvc_train.first_stage import train_first_stage
from fgvc_train.loop import Trainer
from fgvc_train.methods import method_class, method_name
from fgvc_train.recipe import Recipe, auto_recipe
from fgvc_train.run import CONFIG_FILE, WEIGHTS_FILE, Run

logger = logging.getLogger(__name__)

_LABELS_SHOWN = 4


@dataclass(frozen=True)
class TrainingRequest:
    method: str
    data: Path
    out: Path
    backbone: str
    size: int
    weights: str = PRETRAINED
    recipe: str = "auto"
    # Fields of the recipe, or of the method's settings.
    changes: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    device: str = "auto"
    resume: bool = False
    cascade: bool = False


def train(request: TrainingRequest) -> Run:
    method, out = method_name(request.method), request.out
    resuming = request.resume and (out / CONFIG_FILE).is_file()
    if not resuming and out.exists() and (out.is_file() or any(out.iterdir())):
        unfinished = (out / CONFIG_FILE).exists() and not (out / WEIGHTS_FILE).exists()
        remedy = "Continue it with --resume, or choose" if unfinished else "Choose"
        raise RunError(f"{out} is in use and will not be overwritten. {remedy} another --out.")
    _check_size(request.size)
    device = choose_device(request.device)
    torch.manual_seed(request.seed)
    backbone = create_backbone(request.backbone, request.size, request.weights)
    if request.cascade:
        with torch.random.fork_rng([]):  # The full model must not depend on this flag.
            backbone.halved()  # A size that is too small must not show only after training.
    recipe, settings = resolve_settings(method, backbone, request.recipe, request.changes)
    photos = prepare_photos(request.data, recipe.val_fraction, request.seed)
    config = RunConfig(
        method=method,
        backbone=request.backbone,
        weights=request.weights
        if request.weights in (PRETRAINED, RANDOM)
        else sha256(Path(request.weights)),
        size=request.size,
        labels=photos.labels,
        parts=photos.parts,
        seed=request.seed,
        recipe=recipe,
        settings=settings,
    )
    # Built before the folder is, so that settings which do not fit leave nothing behind.
    model = method_class(method)(config, backbone)
    run = _reopen(out, config, photos) if resuming else Run.create(out, config, photos)
    try:
        if run.weights_file.is_file():
            logger.info("The model in %s has already been trained.", out)
        else:
            _describe(config, photos, device)
            Trainer(run, model, photos, device).train()
        del model, backbone  # The first stage needs the GPU's memory.
        if request.cascade:
            train_first_stage(run, device)
    except KeyboardInterrupt:
        logger.warning("Stopped. Repeat the command with --resume to go on from the last epoch.")
        raise
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"The GPU ran out of memory at a batch size of {recipe.batch_size}. Free it and use "
            "--resume, or train in a new folder with a lower --batch-size or --size."
        ) from error
    return run


def _describe(config: RunConfig, photos: PhotoSet, device: Device) -> None:
    counts = (len(photos.split(split)) for split in ("train", "val", "test"))
    logger.info("%d training, %d validation and %d test photos.", *counts)
    more = ", ..." if len(config.labels) > _LABELS_SHOWN else "."
    logger.info(
        "%d classes: %s%s", len(config.labels), ", ".join(config.labels[:_LABELS_SHOWN]), more
    )
    recipe = config.recipe
    logger.info(
        "Training %s with %s at %d px on %s: %d epochs of %s at a rate of %g.",
        *(config.method, config.backbone, config.size, device),
        *(recipe.epochs, recipe.optimizer, recipe.lr),
    )


def resolve_settings(
    method: str, backbone: Backbone, recipe_name: str, changes: Mapping[str, Any]
) -> tuple[Recipe, dict[str, Any]]:
    """The recipe and the method's settings, with `changes` applied to whichever they belong to."""
    kind = method_class(method)
    if recipe_name == "paper":
        chosen = kind.paper_recipe.model_dump() | dict(changes)
    else:
        batch_normalised = any(isinstance(layer, nn.BatchNorm2d) for layer in backbone.modules())
        chosen = {**auto_recipe(batch_normalised).model_dump(), **kind.auto_changes, **changes}
    known = [*kind.Settings.model_fields, *Recipe.model_fields]
    if unknown := chosen.keys() - set(known):
        raise SettingsError(
            f"{method} has no setting {', '.join(sorted(unknown))}. It has: {', '.join(known)}."
        )
    own = {key: chosen.pop(key) for key in kind.Settings.model_fields if key in chosen}
    try:
        return Recipe(**chosen), kind.Settings(**own).model_dump(mode="json")
    except ValidationError as error:
        raise SettingsError(f"Invalid setting. {invalid_fields(error)}.") from error


def _check_size(size: int) -> None:
    try:
        Preprocessing(size=size)
    except ValidationError as error:
        raise SettingsError(f"Invalid setting. {invalid_fields(error)}.") from error


def _reopen(out: Path, config: RunConfig, photos: PhotoSet) -> Run:
    run = Run.open(out)
    before, now = _flat(run.config), _flat(config)
    if changed := [f"{key} was {before[key]}" for key in before if before[key] != now.get(key)]:
        raise RunError(
            f"The run in {out} began with other settings: {', '.join(changed)}. Repeat its "
            "command with --resume, or train in a new folder."
        )
    if run.photos().photos != photos.photos:
        raise RunError(
            f"The photos in {photos.root} are not those that the run in {out} began with. "
            "Restore them, or train in a new folder."
        )
    return Run.create(out, config, photos)  # The photos' folder may have moved.


def _flat(config: RunConfig) -> dict[str, Any]:
    fields = config.model_dump(mode="json", exclude={"labels", "parts"})  # These follow the photos.
    recipe, settings = fields.pop("recipe"), fields.pop("settings")
    return {**fields, **recipe, **settings}
