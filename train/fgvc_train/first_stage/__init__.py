"""The cascade's first stage, which is trained last and lives in the run's `small/` folder.

A run that zooms always has one. To any other it can be added once the run has finished.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fgvc_train.config import RunConfig
from fgvc_train.config.request import resolve_settings
from fgvc_train.data import PhotoSet
from fgvc_train.data.feed import Feed
from fgvc_train.engine.distributed import Resources
from fgvc_train.engine.loop import Trainer
from fgvc_train.errors import RunError
from fgvc_train.first_stage.glance import Glance
from fgvc_train.first_stage.student import FirstStage
from fgvc_train.methods.base import Method
from fgvc_train.run import FIRST_STAGE_FOLDER, Run
from fgvc_train.run.tensors import load_tensors

logger = logging.getLogger(__name__)


def train_first_stage(run: Run, photos: PhotoSet, resources: Resources) -> None:
    small, group, device = _first_stage_run(run), resources.group, resources.device
    if group.on_main(small.weights_file.is_file):
        return
    teacher = group.on_main(run.load_model)
    teacher.to(device.place, memory_format=torch.channels_last)  # type: ignore[call-overload]
    torch.manual_seed(run.config.seed)
    model = _student_of(teacher)
    logger.info("Distilling the model into its first stage, at %d px.", model.backbone.size)
    group.on_main(lambda: small.folder.mkdir(exist_ok=True))
    if isinstance(model, Glance):
        zooms = Feed(photos, run.config, teacher.normalise, device, slices=resources.slices)
        model.note_targets(zooms, group)
    Trainer(small, model, photos, resources).train()


def first_stage_weights(run: Run) -> Path:
    weights = _first_stage_run(run).weights_file
    if run.config.imported_from:
        raise RunError(
            f"The run in {run.folder} was imported, and a first stage must be trained. Start a new "
            "run from it with fgvc-train --init and --cascade."
        )
    if not weights.is_file():
        flags = "--resume" if run.config.glances else "--resume --cascade"
        raise RunError(
            f"The run in {run.folder} has no finished first stage. Repeat its fgvc-train command "
            f"with {flags}, which trains only what is missing."
        )
    return weights


def load_first_stage(run: Run, teacher: Method) -> FirstStage:
    weights, model = first_stage_weights(run), _student_of(teacher)
    model.load_state_dict(load_tensors(weights)[0])
    return model.eval().requires_grad_(False)


def with_length(run: Run, changes: Mapping[str, Any]) -> RunConfig:
    """The run's configuration. Until its first stage begins, that stage's length may change."""
    config, key = run.config, "first_stage_epochs"
    if key not in changes or _first_stage_run(run).folder.exists():
        return config
    recipe, _ = resolve_settings(config.method, config.recipe.model_dump(), {key: changes[key]})
    return config.model_copy(update={"recipe": recipe})


def _student_of(teacher: Method) -> FirstStage:
    return Glance(teacher) if teacher.config.glances else FirstStage(teacher)


def _first_stage_run(run: Run) -> Run:
    recipe = run.config.recipe
    recipe = recipe.model_copy(update={"epochs": recipe.first_stage_epochs or recipe.epochs})
    if run.config.glances and recipe.frozen:
        # A glance shows the subject far smaller than pretraining did, so all its layers adapt.
        recipe = recipe.model_copy(update={"frozen": 0, "lr": 2 * recipe.lr})
    return Run(run.folder / FIRST_STAGE_FOLDER, run.config.model_copy(update={"recipe": recipe}))
