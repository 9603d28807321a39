"""The cascade's first stage: a plain classifier at half the side, taught by the finished model.

It needs only a method's logits and embedding, so it serves every method alike. It lives in the
run's `small/` folder, and can be added to a run that has already finished.
"""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fgvc_train.config import RunConfig
from fgvc_train.config.request import resolve_settings
from fgvc_train.data import PhotoSet
from fgvc_train.data.feed import Batch
from fgvc_train.engine.distributed import Resources
from fgvc_train.engine.linear import spread_of
from fgvc_train.engine.loop import Trainer
from fgvc_train.errors import RunError
from fgvc_train.methods.base import Method, Tensors
from fgvc_train.methods.baseline import Baseline
from fgvc_train.run import Run
from fgvc_train.run.tensors import load_tensors

logger = logging.getLogger(__name__)

_TEMPERATURE = 2
_EMBEDDING_WEIGHT = 1
# The most of a second photo that is blended into each one.
_BLEND = 0.5


class FirstStage(Baseline):
    """It shrinks larger images itself, so that its teacher and it learn from the same view."""

    def __init__(self, teacher: Method) -> None:
        super().__init__(teacher.config, teacher.backbone.halved())
        self._teacher = (teacher,)  # In a tuple, so that it is neither trained nor saved.
        size = teacher.config.size
        blank = torch.zeros(1, 3, size, size, device=teacher.normalise.mean.device)
        self.to_teacher = nn.Linear(self.backbone.width, teacher(blank)["embedding"].shape[1])
        nn.init.eye_(self.to_teacher.weight)

    def pooled(self, images: Tensor) -> Tensor:
        return super().pooled(F.adaptive_avg_pool2d(images, self.backbone.size))

    def losses(self, batch: Batch) -> Tensors:
        # The teacher knows its training photos by heart. Blends show where its borders lie.
        images = batch.images
        share = _BLEND * torch.rand(len(images), 1, 1, 1, device=images.device)
        images = images.lerp(images.roll(1, 0), share)
        with torch.no_grad():
            taught = self._teacher[0](images)
        own = self(images)
        pupil, target = ((x["logits"].float() / _TEMPERATURE).log_softmax(1) for x in (own, taught))
        logits = _TEMPERATURE**2 * F.kl_div(pupil, target, reduction="batchmean", log_target=True)
        wanted = taught["embedding"].float()
        error = self.to_teacher(own["embedding"]).float() - wanted
        embedding = error.square().sum(1).mean() / spread_of(wanted).square()
        loss = logits + _EMBEDDING_WEIGHT * embedding
        return {"loss": loss, "logits": logits, "embedding": embedding}


def train_first_stage(run: Run, photos: PhotoSet, resources: Resources) -> None:
    small, group = _first_stage_run(run), resources.group
    if group.on_main(small.weights_file.is_file):
        return
    teacher = group.on_main(run.load_model)
    teacher.to(resources.device.place, memory_format=torch.channels_last)  # type: ignore[call-overload]
    torch.manual_seed(run.config.seed)
    model = FirstStage(teacher)
    logger.info("Teaching the cascade's first stage, at %d px.", model.backbone.size)
    group.on_main(lambda: small.folder.mkdir(exist_ok=True))
    Trainer(small, model, photos, resources).train()


def load_first_stage(run: Run, teacher: Method) -> FirstStage:
    weights = _first_stage_run(run).weights_file
    if run.config.imported_from:
        raise RunError(
            f"The run in {run.folder} was imported, and a first stage must be trained. Start a new "
            "run from it with fgvc-train --init and --cascade."
        )
    if not weights.is_file():
        raise RunError(
            f"The run in {run.folder} has no first stage for a cascade. Repeat its fgvc-train "
            "command with --resume --cascade, which trains only what is missing."
        )
    model = FirstStage(teacher)
    model.load_state_dict(load_tensors(weights)[0])
    return model.eval().requires_grad_(False)


def with_length(run: Run, changes: Mapping[str, Any]) -> RunConfig:
    """The run's configuration. Until its first stage begins, that stage's length may change."""
    config, key = run.config, "first_stage_epochs"
    if key not in changes or _first_stage_run(run).folder.exists():
        return config
    recipe, _ = resolve_settings(config.method, config.recipe.model_dump(), {key: changes[key]})
    return config.model_copy(update={"recipe": recipe})


def _first_stage_run(run: Run) -> Run:
    recipe = run.config.recipe
    recipe = recipe.model_copy(update={"epochs": recipe.first_stage_epochs or recipe.epochs})
    return Run(run.folder / "small", run.config.model_copy(update={"recipe": recipe}))
