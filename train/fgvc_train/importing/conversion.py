"""From a checkpoint to a finished run that has no photos."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fgvc._support.files import sha256
from fgvc_train.backbones import create_backbone
from fgvc_train.config import RunConfig
from fgvc_train.config.request import resolve_settings
from fgvc_train.data import PhotoSet
from fgvc_train.errors import SettingsError
from fgvc_train.importing.foreign import Foreign
from fgvc_train.importing.labels import benchmark_labels, listed_labels
from fgvc_train.importing.layouts import recognise
from fgvc_train.methods import PAPER_BACKBONE, PAPER_SIZE, method_class
from fgvc_train.run import Run
from fgvc_train.run.folder import Stage, claim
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
            f"The checkpoint decides {', '.join(sorted(others))}, or it does not apply. --set "
            f"takes {', '.join(_CHANGEABLE)}."
        )
    file = Foreign(checkpoint)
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
    with claim(out, False, Stage.NEW):
        run = Run.create(out, config, PhotoSet(root=Path(), photos=()))
        save_tensors(run.weights_file, model.state_dict())
    logger.info(
        "Imported %s as %s wrote it: %d classes, from %s to %s. It will %s photos to %d px and see "
        "the central %d.",
        *(layout.method, layout.origin, len(labels), labels[0], labels[-1]),
        *(recipe.resize, round(config.size / recipe.crop_fraction), config.size),
    )
    return run
