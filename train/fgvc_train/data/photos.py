"""A data set as a list of labelled files."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self
from urllib.parse import unquote_to_bytes

from pydantic import Field, field_serializer, field_validator

from fgvc._support.files import Record
from fgvc._support.walking import printable
from fgvc.images import decode
from fgvc.images.formats import ImageSource
from fgvc.images.framing import Box, Frame

Split = Literal["train", "val", "test"]
# x1, y1, x2, y2 in pixels of the upright photo
Corners = tuple[float, float, float, float]

SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


class Photo(Record):
    path: str  # from the set's root unless it is absolute, with forward slashes
    label: str
    split: Split = "train"
    # Once it has been read: a hash that copies of the file share, and its upright width and height.
    digest: str = ""
    size: tuple[int, int] | None = None
    # Where the data set marks them: the whole subject, and named parts of it.
    box: Corners | None = None
    parts: dict[str, Corners] = {}  # noqa: RUF012  (pydantic copies it)
    # In a run that zooms: where training found the subject, in 0..1 over the photo.
    subject: Box | None = None


class Skipped(NamedTuple):
    path: str
    reason: str


class PhotoSet(Record):
    root: Path
    photos: tuple[Photo, ...]
    # Rows of pixels at the bottom of every photo that are no part of it.
    banner: int = 0
    # Digests of what the runs before this one, through --init, were trained on.
    inherited: tuple[str, ...] = ()
    skipped: tuple[Skipped, ...] = Field(default=(), exclude=True)

    @field_serializer("root", when_used="json")
    def _stored_root(self, root: Path) -> str:
        """JSON cannot hold a name that is not UTF-8, but a URI can."""
        return str(root) if printable(str(root)) == str(root) else root.as_uri()

    @field_validator("root", mode="plain")
    @classmethod
    def _read_root(cls, root: object) -> Path:
        if isinstance(root, str) and root.startswith("file://"):
            root = os.fsdecode(unquote_to_bytes(root.removeprefix("file://")))
        if not isinstance(root, str | Path):
            raise ValueError("it is not a path")
        return Path(root)

    @classmethod
    def of(cls, root: Path, found: Iterable[Photo | Skipped], banner: int = 0) -> Self:
        return cls(root=root, photos=(), banner=banner).holding(found)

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

    def trained_on(self) -> set[str]:
        return {*self.inherited, *(photo.digest for photo in self.split("train"))}

    def holding(self, found: Iterable[Photo | Skipped]) -> Self:
        """Other photos in place of its own. What was skipped adds up."""
        found = list(found)
        return type(self)(
            root=self.root,
            photos=tuple(entry for entry in found if isinstance(entry, Photo)),
            banner=self.banner,
            inherited=self.inherited,
            skipped=(*self.skipped, *(entry for entry in found if isinstance(entry, Skipped))),
        )

    def spread(self, most: int) -> Self:
        """At most so many, taken from each class in turn."""
        seen: Counter[str] = Counter()

        def turn(photo: Photo) -> int:
            seen[photo.label] += 1
            return seen[photo.label]

        return self.holding(sorted(self.photos, key=turn)[:most])

    def source(self, photo: Photo) -> ImageSource:
        def above_banner(width: int, height: int) -> Frame:
            return Frame.whole(width, max(1, height - self.banner))

        path = self.root / photo.path
        return decode(path, above_banner).pixels if self.banner else path


def class_numbers(photos: Iterable[Photo], labels: Sequence[str]) -> list[int]:
    numbers = {label: number for number, label in enumerate(labels)}
    return [numbers[photo.label] for photo in photos]
