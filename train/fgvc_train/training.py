"""From a request to a finished run."""

import logging
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch

from fgvc_train.backbones import Backbone, create_backbone
from fgvc_train.backbones.weights import PRETRAINED, RANDOM
from fgvc_train.config import RunConfig, auto
from fgvc_train.config.request import (
    TrainingRequest,
    check_size,
    require_same_settings,
    resolve_settings,
)
from fgvc_train.data import PhotoSet, prepare_photos, reopen_photos
from fgvc_train.data.findings import report_photos, some
from fgvc_train.engine.device import choose_device
from fgvc_train.engine.distributed import assemble
from fgvc_train.engine.loop import Trainer
from fgvc_train.engine.workplace import Workplace
from fgvc_train.errors import RunError, SettingsError
from fgvc_train.first_stage import train_first_stage, with_length
from fgvc_train.methods import PAPER_BACKBONE, PAPER_SIZE, method_class, method_name
from fgvc_train.methods.base import Method
from fgvc_train.methods.branches import copy_weights
from fgvc_train.run import Run
from fgvc_train.run.folder import Stage, claim, stage_of

logger = logging.getLogger(__name__)


class _Start(NamedTuple):
    config: RunConfig
    photos: PhotoSet
    backbone: Backbone


def train(request: TrainingRequest) -> Run:
    device = choose_device(request.device)
    team = assemble(device.place)
    workplace = Workplace(device, team, request.accumulate)
    with team, ExitStack() as claimed:
        stage = team.ask_leader(partial(stage_of, request.out, request.resume))
        begin = partial(_reopen, stage=stage) if stage else partial(_begin, workplace=workplace)
        config, photos, backbone = team.ask_leader(partial(begin, request))
        if request.cascade:
            backbone.halved()  # A size that is too small must not show only after training.
        # Built before the folder is, so that settings which do not fit leave nothing behind.
        torch.manual_seed(config.seed)
        model = method_class(config.method)(config, backbone)
        model.require_slices(workplace.slices)
        team.ask_each(partial(_require_present, photos))

        def create() -> Run:
            claimed.enter_context(claim(request.out, request.resume, stage))
            return Run.create(request.out, config, photos)

        run = team.ask_leader(create)
        try:
            if stage == Stage.FINISHED:
                logger.info("The model in %s has already been trained.", run.folder)
            else:
                _describe(model, photos, workplace)
                Trainer(run, model, photos, workplace).train()
            del model, backbone  # The first stage needs the GPU's memory.
            if request.cascade:
                train_first_stage(run, photos, workplace)
        except KeyboardInterrupt:
            logger.warning("Stopped. Repeat the command with --resume to go on.")
            raise
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"The GPU ran out of memory at {config.recipe.batch_size // workplace.slices} "
                "photos a pass. Repeat the command with --resume --accumulate "
                f"{2 * request.accumulate}, which halves that and keeps the batch size. If no "
                "smaller pass is allowed, train in a new folder with a lower --size."
            ) from error
        except OSError as error:
            raise RunError(
                f"Training in {run.folder} stopped: {error}. Its last checkpoint is whole. Mend "
                "that, and repeat the command with --resume."
            ) from error
    return run


def _begin(request: TrainingRequest, workplace: Workplace) -> _Start:
    method, origin, seed = method_name(request.method), request.origin(), request.seed or 0
    kind, on_gpu = method_class(method), workplace.device.is_gpu
    earlier = request.earlier_run()
    if earlier:
        name, size = earlier.config.backbone, earlier.config.size
        if request.backbone not in (None, name):
            raise SettingsError(f"The run in {earlier.folder} has {name}. Leave out --backbone.")
    elif request.recipe == "paper":
        name, size = PAPER_BACKBONE, PAPER_SIZE
    else:
        name, size = auto.auto_backbone(request.size, on_gpu)
    name, size = request.backbone or name, size if request.size is None else request.size
    check_size(size)
    backbone = _first_backbone(request, name, size, seed)

    if request.recipe == "paper":
        defaults = kind.paper_recipe.model_dump()
    else:
        defaults = auto.auto_settings(kind, backbone, origin != RANDOM, workplace.team.size)
    if earlier:
        # How these photos must be framed does not depend on the recipe.
        framing = earlier.config.recipe.model_dump(include={"resize", "crop_fraction", "flip"})
        defaults |= framing | {"warm_start": True}
    recipe, settings = resolve_settings(method, defaults, request.changes)
    spent = earlier.photos().trained_on() if earlier else ()
    photos = prepare_photos(request.data, recipe.val_fraction, seed, recipe.cache(size), spent)
    if request.recipe != "paper":
        count = len(photos.split("train"))
        recipe = auto.auto_lengths(recipe, request.changes, count, origin != RANDOM, on_gpu)
    if earlier:
        _compare_classes(earlier, photos)
    config = RunConfig(
        method=method,
        backbone=name,
        weights=origin,
        size=size,
        labels=photos.labels,
        parts=photos.parts,
        seed=seed,
        recipe_name=request.recipe or "auto",
        recipe=recipe,
        settings=settings,
    )
    return _Start(config, photos, backbone)


def _reopen(request: TrainingRequest, stage: Stage) -> _Start:
    run, unbegun = Run.open(request.out), stage == Stage.CONFIGURED
    config = with_length(run, request.changes)
    require_same_settings(request, config, needs_origin=unbegun)
    photos = reopen_photos(request.data, run.photos(), config.cache)
    if unbegun:
        backbone = _first_backbone(request, config.backbone, config.size, config.seed)
    else:
        backbone = create_backbone(config.backbone, config.size)
    return _Start(config, photos, backbone)


def _first_backbone(request: TrainingRequest, name: str, size: int, seed: int) -> Backbone:
    torch.manual_seed(seed)
    if not (earlier := request.earlier_run()):
        return create_backbone(name, size, request.weights or PRETRAINED)
    backbone = create_backbone(name, size)
    copy_weights(earlier.load_model().backbone, backbone)
    return backbone


def _compare_classes(earlier: Run, photos: PhotoSet) -> None:
    before, now = set(earlier.config.labels), set(photos.labels)
    logger.info("Starting from the backbone of %s.", earlier.folder)
    if added := sorted(now - before):
        logger.info("%d new class(es): %s.", len(added), some(added))
    if lost := sorted(before - now):
        logger.warning(
            "%d of its classes have no photos here, so the new model will not know them: %s.",
            *(len(lost), some(lost)),
        )


def _require_present(photos: PhotoSet) -> None:
    if not (path := photos.root / photos.photos[-1].path).is_file():
        raise RunError(f"{path} is missing here. Give every machine the photos at the same path.")


def _describe(model: Method, photos: PhotoSet, workplace: Workplace) -> None:
    config, recipe, processes = model.config, model.config.recipe, workplace.team.size
    report_photos(photos, recipe.balance)
    logger.info(
        "Training %s with %s at %d px on %s%s: "
        "%d epoch(s) of %s at a rate of %g, in batches of %d%s.",
        *(config.method, config.backbone, config.size, workplace.device),
        f", in {processes} processes" if processes > 1 else "",
        *(recipe.epochs, recipe.optimizer, recipe.lr, recipe.batch_size),
        f", with the first {recipe.frozen:.0%} of the backbone frozen" if recipe.frozen else "",
    )
