"""Photos as batches on the training device."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fgvc._support.progress import progress_bar
from fgvc.errors import ImageError
from fgvc.images import decode
from fgvc_train.config import RunConfig
from fgvc_train.data import Photo, PhotoSet
from fgvc_train.data.augment import View, glance_view, plain_view, random_view
from fgvc_train.data.photos import Split, class_numbers
from fgvc_train.engine.device import Device
from fgvc_train.errors import DataError


class Batch(NamedTuple):
    images: Tensor  # [B,3,S,S], normalised
    labels: Tensor  # [B]
    indices: Tensor  # [B], into the split's photos
    transforms: Tensor  # [B,2,3]: (x, y, 1) in the photo's pixels -> (x, y) in 0..1 over the image


class Draw(NamedTuple):
    """The photos of one batch. With a key they are augmented, the same way on every run."""

    indices: Sequence[int]
    key: tuple[int, ...] | None = None


@dataclass
class Feed:
    photos: PhotoSet
    config: RunConfig
    normalise: nn.Module
    device: Device
    # Called before each plain batch. It may raise, to end a long pass.
    check_interrupt: Callable[[], None] = lambda: None
    # The parts into which a batch is cut, to fit in memory.
    slices: int = 1
    # With a size, photos are shown whole, as a glance sees them.
    glance_size: int | None = None

    def labels(self, split: Split) -> list[int]:
        return class_numbers(self.photos.split(split), self.config.labels)

    def plain(self, split: Split, indices: Sequence[int] | None = None) -> Iterator[Batch]:
        """A split, or some of it, in order and as the server would frame it."""
        indices = range(len(self.photos.split(split))) if indices is None else indices
        size = max(1, self.config.recipe.batch_size // self.slices)
        draws = [Draw(indices[start : start + size]) for start in range(0, len(indices), size)]
        with progress_bar() as bar:
            batches = self._load(split, draws, len(indices))
            for batch in bar.track(batches, len(draws), description=f"Viewing {split} photos"):
                self.check_interrupt()
                yield batch

    def augmented(self, draws: Iterable[Draw]) -> Iterator[Batch]:
        return self._load(
            "train", draws, len(self.photos.split("train")) * self.config.recipe.epochs
        )

    def _load(self, split: Split, draws: Iterable[Draw], views: int) -> Iterator[Batch]:
        loader = DataLoader(
            _Batches(
                self.photos,
                self.photos.split(split),
                self.labels(split),
                self.config,
                self.glance_size,
            ),
            sampler=draws,
            batch_size=None,
            # Starting the workers takes longer than decoding a few hundred photos.
            num_workers=self.device.loader_workers if views > 512 else 0,
            worker_init_fn=_leave_process_group,
            pin_memory=self.device.is_gpu,
            # Its own generator: starting a loader must not advance the one that methods draw from.
            generator=torch.Generator(),
        )
        for loaded in loader:
            if isinstance(loaded, ImageError):
                raise DataError(f"{loaded} It was readable when training began. Restore it.")
            pixels, *rest = (part.to(self.device.place, non_blocking=True) for part in loaded)
            yield Batch(self.normalise(pixels), *rest)


def _leave_process_group(_: int) -> None:
    """A signal to the whole group must not end the workers before training has saved."""
    if sys.platform != "win32":
        os.setpgid(0, 0)


@dataclass
class _Batches(Dataset[Any]):
    source: PhotoSet
    photos: list[Photo]
    labels: list[int]
    config: RunConfig
    glance_size: int | None

    def __post_init__(self) -> None:
        self._cache = self.config.cache

    def __getitem__(self, draw: Draw) -> tuple[Tensor, ...] | ImageError:
        photos = [self.photos[index] for index in draw.indices]
        random = None if draw.key is None else np.random.default_rng([self.config.seed, *draw.key])
        try:
            views = [self._view(photo, random) for photo in photos]
        except ImageError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.
        sizes = np.array([[(*(photo.size or (np.nan, np.nan)), 1)] for photo in photos], np.float32)
        return (
            torch.from_numpy(np.stack([view.pixels for view in views])),
            torch.tensor([self.labels[index] for index in draw.indices]),
            torch.tensor(list(draw.indices)),
            torch.from_numpy(np.stack([view.transform for view in views]) / sizes),
        )

    def _view(self, photo: Photo, random: np.random.Generator | None) -> View:
        if photo.split != "train" and not self.config.glances:
            return plain_view(self._cache.served(self.source, photo))
        source, subject = self._cache.source(self.source, photo), photo.subject
        if self.glance_size:
            return glance_view(source, subject, self.glance_size, self.config.recipe.flip, random)
        if random is None:
            return plain_view(
                decode(source, partial(self.config.preprocessing.frame, subject=subject))
            )
        return random_view(source, subject, self.config, random)
