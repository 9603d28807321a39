"""Runs and bundles with random weights, which need neither data nor a download."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from fgvc._support.files import write_record
from fgvc.bundle import MANIFEST_FILE, Bundle
from fgvc.bundle.probes import probe_images
from fgvc.cascade import lead
from fgvc.images.framing import Resize
from fgvc.runtimes import REFERENCE
from fgvc_bench.drawn import draw_birds
from fgvc_bench.report.sections import Section
from fgvc_export.checks.stages import open_stages, results_of
from fgvc_export.exporting import Formats, export
from fgvc_train.backbones import create_backbone
from fgvc_train.config.auto import auto_backbone
from fgvc_train.config.request import TrainingRequest
from fgvc_train.engine.device import choose_device
from fgvc_train.first_stage import first_stage_weights
from fgvc_train.methods import PAPER_SIZE, method_class
from fgvc_train.run import Run
from fgvc_train.run.tensors import load_tensors, save_tensors
from fgvc_train.training import train

_NEVER_UNKNOWN = -1e9


class Model(NamedTuple):
    backbone: str
    size: int
    resize: Resize = "crop"

    @property
    def glances(self) -> bool:
        return self.resize == "zoom"


def model_or_default(
    backbone: str | None, size: int | None, on_gpu: bool | None = None, method: str = "dcl"
) -> Model:
    """What `fgvc-train` would choose on this machine. A named backbone makes a single pass."""
    if backbone:
        return Model(backbone, size or PAPER_SIZE)
    on_gpu = choose_device().is_gpu if on_gpu is None else on_gpu
    return Model(*auto_backbone(size, on_gpu, zoomed=not method_class(method).zooms), "zoom")


def one_pass(model: Model, on_gpu: bool) -> Model:
    """What a peer serves. In place of a zoom, that is a central crop at the usual size."""
    return Model(model.backbone, auto_backbone(None, on_gpu)[1]) if model.glances else model


def untrained_run(folder: Path, method: str, model: Model, photos: int = 2) -> Run:
    """A run of a few steps from random weights, on `photos` drawn photos of each class."""
    backbone, size, resize = model
    draw_birds(folder / "photos", train=photos, test=0)
    weights = folder / "start.safetensors"
    save_tensors(weights, random_weights(backbone, size))
    changes = {"epochs": 1, "first_stage_epochs": 1, "batch_size": 8, "resize": resize}
    request = TrainingRequest(
        method, folder / "photos", folder / "run", backbone, size, str(weights), changes=changes
    )
    with quiet():
        run = train(request)
    if model.glances:
        _see_close_ups(first_stage_weights(run))
    return run


def _see_close_ups(glance: Path) -> None:
    """A random map would send most photos on a search. With this one, each takes one glance."""
    tensors, notes = load_tensors(glance)
    direction = nn.functional.normalize(torch.rand_like(tensors["subject.direction"]), dim=0)
    head = {"subject.direction": direction, "subject.bias": torch.tensor(4.0)}
    save_tensors(glance, tensors | head, notes)


def export_beside(run: Run, formats: Formats) -> Bundle:
    with quiet():
        return export(run, run.folder.with_name("bundle"), formats)


def untrained_bundle(
    folder: Path, method: str, model: Model, formats: Formats, photos: int = 2
) -> Bundle:
    return export_beside(untrained_run(folder, method, model, photos), formats)


def sending_on(bundle: Bundle, percent: float, bodies: Sequence[bytes]) -> Bundle:
    """Sets an untrained glance's threshold, so that it sends `percent` of these uploads on."""
    if not bundle.manifest.glances:
        return bundle
    # A glance sends on whatever is unknown to it. The score is still computed.
    calibrations = tuple(
        c.model_copy(
            update={"familiarity": c.familiarity.model_copy(update={"threshold": _NEVER_UNKNOWN})}
        )
        if c.familiarity
        else c
        for c in bundle.manifest.calibrations
    )
    manifest = bundle.manifest.model_copy(update={"calibrations": calibrations})
    with open_stages(Bundle(bundle.folder, manifest), REFERENCE, "fp32") as classifier:
        leads = [lead(result.first) for result in results_of(classifier, bodies) if result.first]
    threshold = float(np.percentile(leads, percent)) if percent < 100 else None
    write_record(bundle.folder / MANIFEST_FILE, manifest.with_threshold(threshold))
    return Bundle.open(bundle.folder)


def with_assumption(section: Section, bundle: Bundle, percent: float) -> Section:
    """A result of an untrained bundle, with what was assumed of its glance if it has one."""
    note = (
        "Random weights cannot tell which photos are easy. So it is assumed that each photo takes "
        f"one glance, and that {percent:g} % go on to the full model (--sent-on)."
    )
    return section.model_copy(update={"notes": section.notes + [note] * bundle.manifest.glances})


def run_of(bundle: Bundle) -> Run:
    """The run that `export_beside` was given."""
    return Run.open(bundle.folder.with_name("run"))


@contextmanager
def quiet() -> Iterator[None]:
    """Hide what training and export say about photos that are not the user's."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@torch.no_grad()
def random_weights(name: str, size: int) -> dict[str, torch.Tensor]:
    """Unlike a new network's, its residual branches are not zero: zeros would compute faster."""
    torch.manual_seed(0)
    network = create_backbone(name, size).network
    for weight in network.parameters():
        if weight.ndim == 1 and weight.abs().max() < 1e-3:
            weight.uniform_(0.05, 0.2)
    norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1
    if norms:
        pixels = torch.from_numpy(probe_images(8, 128, 128))
        network.train()(pixels.permute(0, 3, 1, 2) / 64 - 2)
    weights: dict[str, torch.Tensor] = network.state_dict()
    return weights
