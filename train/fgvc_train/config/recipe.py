"""How a method is trained: optimiser, schedule and augmentation."""

import math
from typing import Annotated, Literal

from pydantic import Field, field_validator

from fgvc._support.files import Record
from fgvc.images.framing import Preprocessing, Resize
from fgvc_train.data.cache import PhotoCache

_Zoom = Annotated[float, Field(ge=0.1, le=4)]


class Recipe(Record):
    """The defaults are what most of the papers share. `--set` changes any field."""

    epochs: int = Field(ge=1)
    # For the cascade's first stage. By default, the same as `epochs`.
    first_stage_epochs: int | None = Field(default=None, ge=1)
    batch_size: int = Field(default=16, ge=2)
    optimizer: Literal["sgd", "adamw"] = "sgd"
    # The backbones' learning rate. New layers learn `head_lr_factor` times as fast.
    lr: float = Field(gt=0)
    head_lr_factor: float = Field(default=10, gt=0)
    # The first backbone layer's rate relative to the last's. It rises geometrically between them.
    first_lr_factor: float = Field(default=1, gt=0, le=1)
    # The share of a backbone's depth, from its input on, that does not learn at all.
    frozen: float = Field(default=0, ge=0, le=1)
    # Fit the head on the frozen backbone before the first step.
    warm_start: bool = False
    weight_decay: float = Field(default=0, ge=0)
    # Fractions of a phase. The rate is divided by 10 at each of `lr_steps`, or decays by cosine.
    warmup: float = Field(default=0, ge=0, lt=1)
    lr_steps: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = ()
    label_smoothing: float = Field(default=0, ge=0, lt=1)
    # Count every class alike, however few photos it has.
    balance: bool = False

    resize: Resize = "squash"
    crop_fraction: float = Field(default=448 / 512, gt=0, le=1)
    # A training crop's side is drawn from this range, as a multiple of the test crop's.
    zoom: tuple[_Zoom, _Zoom] = (1, 1)
    rotation: float = Field(default=0, ge=0, le=180)  # degrees either way
    flip: bool = True
    val_fraction: float = Field(default=0.1, gt=0, lt=1)

    @field_validator("zoom")
    @classmethod
    def _is_a_range(cls, zoom: tuple[float, float]) -> tuple[float, float]:
        if zoom[0] > zoom[1]:
            raise ValueError("the smaller number must come first")
        return zoom

    def lr_factor(self, progress: float) -> float:
        """The share of the full rate at `progress`, 0 to 1, through a phase."""
        if progress < self.warmup:
            return progress / self.warmup
        if self.lr_steps:
            return 0.1 ** sum(progress >= step for step in self.lr_steps)
        return (1 + math.cos(math.pi * (progress - self.warmup) / (1 - self.warmup))) / 2

    def preprocessing(self, size: int) -> Preprocessing:
        return Preprocessing(size=size, resize=self.resize, crop_fraction=self.crop_fraction)

    def cache(self, size: int) -> PhotoCache:
        return PhotoCache(self.preprocessing(size), self.zoom[0])
