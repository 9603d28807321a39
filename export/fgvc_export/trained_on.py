"""Short hashes of the training files, with which an evaluation keeps those out of its scores."""

from collections.abc import Callable
from pathlib import Path

from fgvc.bundle import Bundle
from fgvc_train.data import Photo, PhotoSet

_FILE = "trained_on.txt"
_LENGTH = 16


def write_trained_on(folder: Path, photos: PhotoSet) -> None:
    if hashes := sorted({digest[:_LENGTH] for digest in photos.trained_on()}):
        (folder / _FILE).write_text("\n".join(hashes) + "\n")


def read_trained_on(bundle: Bundle) -> Callable[[Photo], bool] | None:
    if not (bundle.folder / _FILE).is_file():
        return None
    hashes = set((bundle.folder / _FILE).read_text().split())
    return lambda photo: photo.digest[:_LENGTH] in hashes
