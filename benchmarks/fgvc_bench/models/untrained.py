"""Runs and bundles with random weights, which need neither data nor a download."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from fgvc.bundle import Bundle
from fgvc.bundle.probes import probe_images
from fgvc_bench.drawn import draw_birds
from fgvc_export.exporting import Formats, export
from fgvc_train.backbones import create_backbone
from fgvc_train.config.auto import auto_backbone
from fgvc_train.config.request import TrainingRequest
from fgvc_train.engine.device import choose_device
from fgvc_train.methods import PAPER_SIZE
from fgvc_train.run import Run
from fgvc_train.run.tensors import save_tensors
from fgvc_train.training import train


def model_or_default(
    backbone: str | None, size: int | None, on_gpu: bool | None = None
) -> tuple[str, int]:
    """With neither, the backbone and size that `fgvc-train` would choose on this machine."""
    if backbone:
        return backbone, size or PAPER_SIZE
    return auto_backbone(size, choose_device().is_gpu if on_gpu is None else on_gpu)


def untrained_run(folder: Path, method: str, backbone: str, size: int, photos: int = 2) -> Run:
    """A run of a few steps from random weights, on `photos` drawn photos of each class."""
    draw_birds(folder / "photos", train=photos, test=0)
    weights = folder / "start.safetensors"
    save_tensors(weights, random_weights(backbone, size))
    changes = {"epochs": 1, "batch_size": 8}
    request = TrainingRequest(
        method, folder / "photos", folder / "run", backbone, size, str(weights), changes=changes
    )
    with quiet():
        return train(request)


def export_beside(run: Run, formats: Formats) -> Bundle:
    with quiet():
        return export(run, run.folder.with_name("bundle"), formats)


def untrained_bundle(
    folder: Path, method: str, backbone: str, size: int, formats: Formats, photos: int = 2
) -> Bundle:
    return export_beside(untrained_run(folder, method, backbone, size, photos), formats)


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
