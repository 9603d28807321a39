"""Putting a bundle in place only once it is whole and verified."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fgvc.bundle import MANIFEST_FILE, Bundle
from fgvc.errors import BundleError
from fgvc.files import hidden_sibling
from fgvc.manifest import Manifest


def earlier_export(out: Path, weights_sha256: str) -> Manifest | None:
    """What `out` already holds of these same weights. Anything else there is in the way."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return None
    if not (out / MANIFEST_FILE).is_file():
        raise BundleError(f"{out} is in use and is no bundle. Choose another --out.")
    manifest = Bundle.open(out).manifest
    if manifest.weights_sha256 != weights_sha256:
        raise BundleError(
            f"{out} holds another model, which will not be overwritten. Move or delete it, or "
            "choose another --out."
        )
    return manifest


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of `out` if the block succeeds."""
    out = out.resolve()
    stage, previous = hidden_sibling(out), hidden_sibling(out)
    stage.mkdir(parents=True)
    try:
        yield stage
        if out.exists():
            _carry_over(out, stage)
            out.rename(previous)
        stage.rename(out)
    finally:
        if previous.exists() and not out.exists():
            previous.rename(out)
        shutil.rmtree(stage, ignore_errors=True)
        shutil.rmtree(previous, ignore_errors=True)


def _carry_over(old: Path, new: Path) -> None:
    """Keep what the new export did not write: cached engines, and the user's own notes."""

    def written(folder: str, names: list[str]) -> list[str]:
        twin = new / Path(folder).relative_to(old)
        return [name for name in names if (twin / name).is_file()]

    shutil.copytree(old, new, symlinks=True, ignore=written, dirs_exist_ok=True)
