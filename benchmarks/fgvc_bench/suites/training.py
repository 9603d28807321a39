"""Training beside the loop that a user would write with timm, on the same network and photos."""

import logging
import os
import shutil
import time
from itertools import cycle
from math import ceil
from pathlib import Path
from statistics import median
from unittest.mock import patch

import timm
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder

from fgvc_bench.harness.uploads import generated_uploads
from fgvc_bench.models.untrained import random_weights
from fgvc_bench.report.sections import Chart, Section
from fgvc_train.config.request import TrainingRequest
from fgvc_train.engine import loop
from fgvc_train.engine.device import Device, choose_device
from fgvc_train.run.tensors import save_tensors
from fgvc_train.training import train

_BATCH = 16
_FEWEST_BATCHES_ON_GPU = 128
_SIZES = {"500 x 375": (500, 375), "12 MP": (4000, 3000)}
_LONGEST_PEER_SECONDS = 15
_AS_THE_PLAIN_LOOP = {"frozen": 0, "warm_start": False, "resize": "crop"}


def compare_training(scratch: Path, backbone: str, size: int, photos: int, rounds: int) -> Section:
    device, rows, weights = choose_device(), [], scratch / "start.safetensors"
    # Whole batches. Loaders work ahead, so an epoch must be far longer than their queues.
    photos = _BATCH * max(ceil(photos / _BATCH), _FEWEST_BATCHES_ON_GPU if device.is_gpu else 1)
    save_tensors(weights, random_weights(backbone, size))
    for name, shape in _SIZES.items():
        data = _write_photos(scratch / name, generated_uploads(*shape, count=4), photos)
        changes = {"epochs": 2, "batch_size": _BATCH, **_AS_THE_PLAIN_LOOP}
        request = TrainingRequest(
            "baseline", data, scratch / "run", backbone, size, str(weights), changes=changes
        )
        with patch.dict(os.environ, FGVC_CACHE=str(scratch / "cache")):
            rates = [
                (_our_rate(request, photos), _plain_rate(data, backbone, weights, size, device))
                for _ in range(rounds)
            ]
        ratios = [ours / plain for ours, plain in rates]
        rows.append(
            {
                "Photos": name,
                "fgvc, photos/s": median(ours for ours, _ in rates),
                "Plain loop, photos/s": median(plain for _, plain in rates),
                "Ratio": median(ratios),
                "Range": f"{min(ratios):.2f} to {max(ratios):.2f}",
            }
        )
    note = (
        f"On {device}, in batches of {_BATCH}, over {rounds} alternating round(s). Both train "
        "every layer with fused AdamW in channels-last, with the same autocast and loaders. "
        f"fgvc's time is its second epoch of {photos} photos, with validation and any checkpoint. "
        "Filling its cache, which decodes each photo once before training, is not timed."
    )
    chart = Chart(kind="bars", x="Ratio", label="Photos")
    return Section(title=f"Training: {backbone} at {size} px", notes=[note], rows=rows, chart=chart)


def _write_photos(folder: Path, bodies: list[bytes], count: int) -> Path:
    """Two classes, each with links to one photo for training and another photo to validate."""
    paths = [folder / split / label / "0.jpg" for split in ("train", "val") for label in "ab"]
    for path, body in zip(paths, bodies, strict=True):
        path.parent.mkdir(parents=True)
        path.write_bytes(body)
    for number, path in zip(range(2, count), cycle(paths[:2])):
        path.with_stem(str(number)).hardlink_to(path)
    return folder


def _our_rate(request: TrainingRequest, photos: int) -> float:
    ends: list[float] = []

    def note_epoch(record: logging.LogRecord) -> bool:
        ends.append(record.created)
        return True

    loop.logger.setLevel(logging.INFO)
    with patch.object(loop.logger, "filters", [note_epoch]):
        train(request)
    shutil.rmtree(request.out)
    return photos / (ends[-1] - ends[-2])


def _plain_rate(data: Path, backbone: str, weights: Path, size: int, device: Device) -> float:
    transform = timm.data.create_transform(
        size,
        is_training=True,
        scale=(0.5, 1),
        color_jitter=None,  # type: ignore[arg-type]
    )
    photos = ImageFolder(data / "train", transform)
    overlay = {"file": str(weights), "custom_load": False}
    model = timm.create_model(
        backbone, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=2
    )
    if hasattr(model, "set_input_size"):
        model.set_input_size(img_size=(size, size))  # type: ignore[operator]
    model.train().to(device.place, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    # Long enough to use up what the loader prepared while the first step warmed up.
    warm_up = 2 * device.loader_workers + 2
    loader = DataLoader(
        photos,
        _BATCH,
        sampler=RandomSampler(photos, num_samples=len(photos) + warm_up * _BATCH),
        num_workers=device.loader_workers,
        pin_memory=device.is_gpu,
    )
    seen, started = 0, time.monotonic()
    for step, (images, labels) in enumerate(loader, 1):
        images = images.to(device.place, non_blocking=True, memory_format=torch.channels_last)
        with device.autocast():
            loss = F.cross_entropy(model(images), labels.to(device.place, non_blocking=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += len(labels)
        if step == warm_up:
            loss.item()
            seen, started = 0, time.monotonic()
        elif step > warm_up and time.monotonic() - started > _LONGEST_PEER_SECONDS:
            break
    loss.item()
    return seen / (time.monotonic() - started)
