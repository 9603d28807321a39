"""`run.json`: every choice that defines a run."""

from typing import Any

from fgvc._support.files import Record
from fgvc.images.framing import Preprocessing
from fgvc_train.config.recipe import Recipe
from fgvc_train.data.cache import PhotoCache


class RunConfig(Record):
    format_version: int = 3
    method: str
    backbone: str
    # What the backbone started from: pretrained, none, or the SHA-256 of a file.
    weights: str = "pretrained"
    # The code that trained it, if that was not fgvc.
    imported_from: str | None = None
    size: int
    labels: tuple[str, ...]
    # The parts that the data set marks with boxes, for a method that can learn from them.
    parts: tuple[str, ...] = ()
    seed: int = 0
    recipe_name: str | None = None  # auto or paper
    recipe: Recipe
    # The method's own, in full.
    settings: dict[str, Any]

    @property
    def preprocessing(self) -> Preprocessing:
        return self.recipe.preprocessing(self.size)

    @property
    def glances(self) -> bool:
        """Whether a first stage finds the subject, which the model then zooms in on."""
        return self.recipe.resize == "zoom"

    @property
    def cache(self) -> PhotoCache:
        return self.recipe.cache(self.size)
