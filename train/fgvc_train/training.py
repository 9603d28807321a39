"""From a request to a finished run."""

import logging
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch

from fgvc_train.backbones import PRETRAINED, RANDOM, Backbone, create_backbone
from fgvc_train.config import RunConfig, auto
from fgvc_train.config.request import (
    TrainingRequest,
    check_size,
    require_same_settings,
    resolve_settings,
)
from fgvc_train.data import PhotoSet, prepare_photos, reopen_photos
from fgvc_train.data.findings import abbreviate, report_cropping, report_photos
from fgvc_train.engine.device import choose_device
from fgvc_train.engine.distributed import Resources, join_process_group
from fgvc_train.engine.loop import Trainer
from fgvc_train.errors import RunError, SettingsError
from fgvc_train.first_stage import train_first_stage, with_length
from fgvc_train.first_stage.locating import with_subjects
from fgvc_train.methods import PAPER_BACKBONE, PAPER_SIZE, method_class, method_name
from fgvc_train.methods.base import Method
from fgvc_train.methods.branches import copy_weights
from fgvc_train.run import Run
from fgvc_train.run.folder import RunStatus, lock_folder, run_status

logger = logging.getLogger(__name__)


class _Start(NamedTuple):
    config: RunConfig
    photos: PhotoSet
    backbone: Backbone


def train(request: TrainingRequest) -> Run:
    device = choose_device(request.device)
    group = join_process_group(device)
    resources = Resources(device, group, request.accumulate)
    with group, ExitStack() as locks:
        status = group.on_main(partial(run_status, request.out, request.resume))
        begin = partial(_reopen, status=status) if status else partial(_begin, resources=resources)
        config, photos, backbone = group.on_main(partial(begin, request))
        if request.cascade:
            # Fails now, rather than after training, if the size is too small.
            backbone.resized(config.size // 2)
        # Built before the folder is, so that settings which do not fit leave nothing behind.
        torch.manual_seed(config.seed)
        model = method_class(config.method)(config, backbone)
        model.require_slices(resources.slices)
        group.on_all(partial(_require_present, photos))

        def create() -> Run:
            locks.enter_context(lock_folder(request.out, request.resume, status))
            return Run.create(request.out, config, photos)

        run = group.on_main(create)
        try:
            if status == RunStatus.FINISHED:
                logger.info("The model in %s has already been trained.", run.folder)
            else:
                _describe(model, photos, resources)
                Trainer(run, model, photos, resources).train()
            del model, backbone  # The first stage needs the GPU's memory.
            if request.cascade or config.glances:
                train_first_stage(run, photos, resources)
        except KeyboardInterrupt:
            logger.warning("Training was stopped. To continue, repeat the command with --resume.")
            raise
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"The GPU ran out of memory with {config.recipe.batch_size // resources.slices} "
                "photos in each forward pass. Repeat the command with --resume --accumulate "
                f"{2 * request.accumulate}, which halves that number and keeps the batch size. If "
                "the passes cannot get smaller, train in a new folder with a lower --size."
            ) from error
        except OSError as error:
            raise RunError(
                f"Training in {run.folder} stopped: {error}. Its last checkpoint is intact. Fix "
                "the cause, and repeat the command with --resume."
            ) from error
    return run


def _begin(request: TrainingRequest, resources: Resources) -> _Start:
    method, origin, seed = method_name(request.method), request.origin(), request.seed or 0
    kind, on_gpu = method_class(method), resources.device.is_gpu
    earlier = request.earlier_run()
    asked = request.changes.get("resize") or (earlier and earlier.config.recipe.resize)
    if earlier:
        name, size = earlier.config.backbone, earlier.config.size
        if request.backbone not in (None, name):
            raise SettingsError(
                f"--init reuses the backbone of {earlier.folder}, which is {name}. Leave out "
                "--backbone."
            )
    elif request.recipe == "paper":
        name, size = PAPER_BACKBONE, PAPER_SIZE
    else:
        # Other backbones, and the regions that some methods cut, are tuned to the usual sizes.
        zooms = asked == "zoom" or (not asked and origin != RANDOM)
        zoomed = zooms and not request.backbone and not kind.zooms
        name, size = auto.auto_backbone(request.size, on_gpu, zoomed)
    name, size = request.backbone or name, size if request.size is None else request.size
    check_size(size)
    backbone = _first_backbone(request, name, size, seed)
    finds_subjects = auto.finds_subjects(backbone, origin != RANDOM)
    resize = asked or ("zoom" if finds_subjects else "crop")
    if resize == "zoom" and not finds_subjects:
        logger.warning(
            "Only a pretrained ViT, such as the default backbone, finds a small subject. With this "
            "one, the zoom will cover most of each photo."
        )

    if request.recipe == "paper":
        defaults = kind.paper_recipe.model_dump()
    else:
        defaults = auto.auto_settings(
            kind, backbone, origin != RANDOM, resources.group.size, resize
        )
    if earlier:
        # How these photos must be framed does not depend on the recipe.
        framing = earlier.config.recipe.model_dump(include={"resize", "crop_fraction", "flip"})
        if resize != framing["resize"] and "zoom" in (resize, framing["resize"]):
            del framing["crop_fraction"]  # of the subject in one, and of the photo in the other
        defaults |= framing | {"warm_start": True}
    recipe, settings = resolve_settings(method, defaults, request.changes)
    already_trained = earlier.photos().trained_on() if earlier else ()
    photos = prepare_photos(
        request.data, recipe.val_fraction, seed, recipe.cache(size), already_trained
    )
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
    if config.glances:
        kind(config, backbone)  # Settings that do not fit should fail before this long step.
        photos = with_subjects(photos, config, backbone, resources.device)
    return _Start(config, photos, backbone)


def _reopen(request: TrainingRequest, status: RunStatus) -> _Start:
    run, not_started = Run.open(request.out), status == RunStatus.CONFIGURED
    config = with_length(run, request.changes)
    require_same_settings(request, config, needs_origin=not_started)
    photos = reopen_photos(request.data, run.photos(), config.cache)
    if not_started:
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
        logger.info("The data adds %d new class(es): %s.", len(added), abbreviate(added))
    if lost := sorted(before - now):
        logger.warning(
            "%d of that run's classes have no photos in --data, so the new model will not know "
            "them: %s.",
            *(len(lost), abbreviate(lost)),
        )


def _require_present(photos: PhotoSet) -> None:
    if not (path := photos.root / photos.photos[-1].path).is_file():
        raise RunError(
            f"{path} is missing on this machine. Every machine needs the photos at the same path."
        )


def _describe(model: Method, photos: PhotoSet, resources: Resources) -> None:
    config, recipe, processes = model.config, model.config.recipe, resources.group.size
    report_photos(photos, recipe.balance)
    report_cropping(photos, config.preprocessing)
    logger.info(
        "Training %s with %s at %d px on %s%s: "
        "%d epoch(s) with %s, a learning rate of %g and a batch size of %d%s.",
        *(config.method, config.backbone, config.size, resources.device),
        f", in {processes} processes" if processes > 1 else "",
        *(recipe.epochs, recipe.optimizer, recipe.lr, recipe.batch_size),
        f". The first {recipe.frozen:.0%} of the backbone is frozen" if recipe.frozen else "",
    )
