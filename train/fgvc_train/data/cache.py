"""Shrunk copies of large photos, so that each is decoded once and not in every epoch and run.

Entries are named by a photo's content, so they never go stale. What training sees is the same
whether or not an entry is there, or can be written.
"""

import os
import struct
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import floor, log2
from pathlib import Path
from typing import NamedTuple, cast

import cv2
import numpy as np
import simplejpeg

from fgvc.images import Picture, decode
from fgvc.images.colour import Pixels
from fgvc.images.formats import ImageSource
from fgvc.images.framing import Box, Frame, Preprocessing, scales
from fgvc_train.data.photos import Photo, PhotoSet
from fgvc_train.data.store import mark_used, store_at

# A checksum of the rest, and the photo's upright width and height.
_HEADER = struct.Struct("<III")
# A photo is copied if that leaves at most this share of its side.
_WORTHWHILE = 0.7
_QUALITY = 95
# Raised whenever `decode` gives other pixels for some file.
_DECODER = 4
# A subject is taken to fill this share of its photo, until it is known to fill less.
_USUAL_SUBJECT = 0.5
# Enough to show that a photo decodes.
THUMBNAIL = Preprocessing(size=16)


class Copy(NamedTuple):
    """An image that shows a whole photo of `width` x `height`, though maybe in fewer pixels."""

    source: ImageSource
    width: int
    height: int


def cache_folder() -> Path:
    return Path(os.environ.get("FGVC_CACHE") or Path.home() / ".cache" / "fgvc") / "photos"


@dataclass(frozen=True)
class PhotoCache:
    preprocessing: Preprocessing
    closest_zoom: float  # the side of the smallest training crop, relative to the served one
    folder: Path = field(default_factory=cache_folder)

    def trim(self) -> None:
        store_at(self.folder).trim()

    def read(self, photos: PhotoSet, photo: Photo) -> Copy:
        """With all the detail that training views need. Unless it is cached, it is decoded."""
        entry = self._entry(photos, photo, f"{self._closest(photo)}.jpg")
        if stored := _read(entry):
            return stored
        source = photos.source(photo)
        picture = decode(source, partial(self._whole, photo))
        if not self._is_large(photo, picture.width, picture.height):
            return Copy(source, picture.width, picture.height)
        return _write(entry, picture, simplejpeg.encode_jpeg(picture.pixels, _QUALITY))

    def source(self, photos: PhotoSet, photo: Photo) -> ImageSource:
        """For a photo that has been read: its copy, or itself if it is small."""
        is_large = photo.size and self._is_large(photo, *photo.size)
        return self.read(photos, photo).source if is_large else photos.source(photo)

    def served(self, photos: PhotoSet, photo: Photo) -> Picture:
        """Exactly what the server would make of the photo, if it does not zoom."""
        entry, frame = self._entry(photos, photo, "png"), self.preprocessing.frame
        if stored := _read(entry):
            encoded = np.frombuffer(cast(bytes, stored.source), np.uint8)
            pixels = cast(Pixels, cv2.imdecode(encoded, cv2.IMREAD_COLOR))
            return Picture(pixels, frame(stored.width, stored.height), *stored[1:])
        picture = decode(photos.source(photo), frame)
        if self._is_large(photo, picture.width, picture.height):
            _write(entry, picture, cv2.imencode(".png", picture.pixels)[1].tobytes())
        return picture

    def _closest(self, photo: Photo) -> float:
        """The side of the photo's smallest crop, relative to the frame that all of it fills."""
        if self.preprocessing.resize != "zoom":
            return self.closest_zoom
        share = min(_USUAL_SUBJECT, max(photo.subject.size) if photo.subject else 1)
        return self.closest_zoom * 2.0 ** floor(log2(share))  # so that runs share their copies

    def _is_large(self, photo: Photo, width: int, height: int) -> bool:
        return self._scale(photo, width, height) <= _WORTHWHILE

    def _scale(self, photo: Photo, width: int, height: int) -> float:
        return max(scales(self.preprocessing.frame(width, height), min(self._closest(photo), 1)))

    def _whole(self, photo: Photo, width: int, height: int) -> Frame:
        if not self._is_large(photo, width, height):
            return THUMBNAIL.frame(width, height)
        scale = self._scale(photo, width, height)
        return Frame.scaled(Box(0, 0, width, height), scale, scale)

    def _entry(self, photos: PhotoSet, photo: Photo, kind: str) -> Path:
        shape = "-".join(map(str, (*self.preprocessing.model_dump().values(), photos.banner, kind)))
        return self.folder / f"{_DECODER}-{shape}" / photo.digest[:2] / photo.digest


def _read(entry: Path) -> Copy | None:
    with suppress(OSError, struct.error):
        content = entry.read_bytes()
        checksum, width, height = _HEADER.unpack_from(content)
        if checksum == zlib.crc32(content[4:]):
            mark_used(entry)
            return Copy(content[_HEADER.size :], width, height)
    return None


def _write(entry: Path, picture: Picture, encoded: bytes) -> Copy:
    rest = _HEADER.pack(0, picture.width, picture.height)[4:] + encoded
    store_at(entry.parents[2]).add(entry, struct.pack("<I", zlib.crc32(rest)) + rest)
    return Copy(encoded, picture.width, picture.height)
