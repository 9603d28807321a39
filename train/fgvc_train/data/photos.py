"""A data set as a list of labelled files."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from fgvc.files import Record

Split = Literal["train", "val", "test"]
# x1, y1, x2, y2 in pixels of the upright photo
Box = tuple[float, float, float, float]


class Photo(Record):
    path: str  # from the set's root, with forward slashes
    label: str
    split: Split = "train"
    # Of the file's content, once it has been read: copies of one photo share it.
    digest: str = ""
    # Where the data set marks them: the whole subject, and named parts of it.
    box: Box | None = None
    parts: dict[str, Box] = {}  # noqa: RUF012  (pydantic copies it)


class PhotoSet(Record):
    root: Path
    photos: tuple[Photo, ...]

    @cached_property
    def labels(self) -> tuple[str, ...]:
        return tuple(sorted({photo.label for photo in self.photos if photo.split == "train"}))

    @property
    def parts(self) -> tuple[str, ...]:
        """The parts marked in training photos, in the order of the photo that has the most."""
        fullest_first = sorted(self.split("train"), key=lambda photo: -len(photo.parts))
        return tuple(dict.fromkeys(name for photo in fullest_first for name in photo.parts))

    def split(self, name: Split) -> list[Photo]:
        return [photo for photo in self.photos if photo.split == name]

    def holding(self, photos: Iterable[Photo]) -> Self:
        return type(self)(root=self.root, photos=tuple(photos))
