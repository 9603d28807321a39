"""From a checkpoint to a finished run that has no photos."""

import logging
import unicodedata
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from fgvc._support.files import sha256
from fgvc_train.backbones import create_backbone
from fgvc_train.config import RunConfig
from fgvc_train.config.request import resolve_settings
from fgvc_train.data import PhotoSet
from fgvc_train.data.official import readable
from fgvc_train.data.spelling import first_near_duplicate
from fgvc_train.data.spreadsheet import read_lines
from fgvc_train.errors import DataError, SettingsError
from fgvc_train.importing.checkpoint import ExternalCheckpoint
from fgvc_train.importing.layouts import recognise
from fgvc_train.methods import PAPER_BACKBONE, PAPER_SIZE, method_class
from fgvc_train.run import Run
from fgvc_train.run.folder import RunStatus, lock_folder
from fgvc_train.run.tensors import save_tensors

logger = logging.getLogger(__name__)

# Any other setting could add layers, which would keep their random weights.
_CHANGEABLE = ("middle_pool", "resize", "crop_fraction")


def import_checkpoint(
    checkpoint: Path,
    classes: str | Path,
    out: Path | None,
    source: str | None,
    changes: Mapping[str, Any],
) -> Run:
    """`classes` is a benchmark set's name, or a file of labels."""
    if others := changes.keys() - set(_CHANGEABLE):
        raise SettingsError(
            f"{', '.join(sorted(others))} cannot be set for an imported model. --set takes only "
            f"{', '.join(_CHANGEABLE)}."
        )
    if changes.get("resize") == "zoom":
        raise SettingsError(
            "An imported model has no first stage to find the subject. Set resize to crop, squash "
            "or pad, or train a new run from it with fgvc-train --init and --resize zoom."
        )
    file = ExternalCheckpoint(checkpoint)
    file.source = source or file.source
    layout = recognise(file, classes if isinstance(classes, str) else None, changes)
    if isinstance(classes, str):
        labels = benchmark_labels(classes, layout.sorts_by_folder)
    else:
        labels = listed_labels(classes)
    # A list of the user's that is one short has more likely lost a line.
    spare = layout.counts_from_one and isinstance(classes, str)
    if layout.outputs - len(labels) not in (0, spare):
        raise file.error(
            f"has {layout.outputs} outputs, but {classes} has {len(labels)} classes. Name the data "
            "set that it was trained on, or list one label for each output."
        )
    kind = method_class(layout.method)
    defaults = {**kind.paper_recipe.model_dump(), **layout.changes}
    recipe, settings = resolve_settings(layout.method, defaults, changes)
    config = RunConfig(
        method=layout.method,
        backbone=PAPER_BACKBONE,
        weights=sha256(checkpoint),
        imported_from=layout.origin,
        size=PAPER_SIZE,
        labels=labels,
        recipe=recipe,
        settings=settings,
    )
    model = kind(config, create_backbone(config.backbone, config.size))
    layout.fill(model)
    file.require_none_left()

    out = out or Path("runs", layout.method)
    with lock_folder(out, False, RunStatus.NEW):
        run = Run.create(out, config, PhotoSet(root=Path(), photos=()))
        save_tensors(run.weights_file, model.state_dict())
    logger.info(
        "Imported a %s model written by %s. It has %d classes, from %s to %s. Photos will be "
        "resized to %d px with resize=%s, and then cropped to the central %d px.",
        *(layout.method, layout.origin, len(labels), labels[0], labels[-1]),
        *(round(config.size / recipe.crop_fraction), recipe.resize, config.size),
    )
    return run


def benchmark_labels(dataset: str, by_folder: bool) -> tuple[str, ...]:
    """In the set's own order or, as the official Cross-X code has it, that of its class folders."""
    lines = (files(__package__) / "classes" / f"{dataset}.txt").read_text("utf-8").splitlines()
    if dataset == "nabirds":  # Its folders are its ids, so that 1000 sorts before 295.
        names = dict(line.split(" ", 1) for line in lines)
    else:
        names = {line.replace("/", ""): line for line in lines}
    plain = readable(names)
    return tuple(plain[folder] for folder in (sorted(plain) if by_folder else plain))


def listed_labels(file: Path) -> tuple[str, ...]:
    labels = [unicodedata.normalize("NFC", line.strip()) for line in read_lines(file)]
    labels = list(filter(None, labels))
    if duplicate := first_near_duplicate(labels):
        raise DataError(
            f"{file} lists {duplicate[0]!r} more than once, the second time as {duplicate[1]!r}. "
            "Give each class one line, with names that differ by more than letter case and spaces."
        )
    return tuple(labels)
