"""Photos as batches on the training device."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fgvc.errors import ImageError
from fgvc_train.augment import plain_view, random_view
from fgvc_train.config import RunConfig
from fgvc_train.data import Photo, PhotoSet
from fgvc_train.data.photos import Split
from fgvc_train.device import Device


class Batch(NamedTuple):
    images: Tensor  # [B,3,S,S], normalised
    labels: Tensor  # [B]
    indices: Tensor  # [B], into the split's photos
    transforms: Tensor  # [B,2,3]: (x, y, 1) in the photo's pixels -> (x, y) in 0..1 over the image


class Draw(NamedTuple):
    """The photos of one batch. With a step they are augmented, the same way on every run."""

    indices: Sequence[int]
    step: int | None = None


@dataclass
class Feed:
    photos: PhotoSet
    config: RunConfig
    normalise: nn.Module
    device: Device

    def labels(self, split: Split) -> list[int]:
        index = {label: position for position, label in enumerate(self.config.labels)}
        return [index[photo.label] for photo in self.photos.split(split)]

    def plain(self, split: Split) -> Iterator[Batch]:
        """A split in order, as the server would see it."""
        count, size = len(self.photos.split(split)), self.config.recipe.batch_size
        draws = [Draw(range(start, min(start + size, count))) for start in range(0, count, size)]
        return self._load(split, draws, count)

    def augmented(self, draws: Iterable[Draw]) -> Iterator[Batch]:
        return self._load(
            "train", draws, len(self.photos.split("train")) * self.config.recipe.epochs
        )

    def _load(self, split: Split, draws: Iterable[Draw], views: int) -> Iterator[Batch]:
        loader = DataLoader(
            _Batches(self.photos, self.photos.split(split), self.labels(split), self.config),
            sampler=draws,
            batch_size=None,
            # Starting the workers takes longer than decoding a few hundred photos.
            num_workers=self.device.loader_workers if views > 512 else 0,
            pin_memory=self.device.is_gpu,
            # Its own generator: starting a loader must not advance the one that methods draw from.
            generator=torch.Generator(),
        )
        for loaded in loader:
            if isinstance(loaded, ImageError):
                raise loaded
            pixels, *rest = (part.to(self.device.place, non_blocking=True) for part in loaded)
            yield Batch(self.normalise(pixels), *rest)


@dataclass
class _Batches(Dataset[Any]):
    source: PhotoSet
    photos: list[Photo]
    labels: list[int]
    config: RunConfig

    def __getitem__(self, draw: Draw) -> tuple[Tensor, ...] | ImageError:
        paths = [self.source.root / self.photos[index].path for index in draw.indices]
        try:
            if draw.step is None:
                views = [plain_view(path, self.config.preprocessing) for path in paths]
            else:
                random = np.random.default_rng([self.config.seed, draw.step, 1])
                views = [random_view(path, self.config, random) for path in paths]
        except ImageError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.
        return (
            torch.from_numpy(np.stack([view.pixels for view in views])),
            torch.tensor([self.labels[index] for index in draw.indices]),
            torch.tensor(list(draw.indices)),
            torch.from_numpy(np.stack([view.transform for view in views])),
        )
