"""A bundle's folder during export: one export at a time, whose files appear once all are verified.

All work is done inside the folder, since it may be a mount point, or the only writable place.
"""

import filecmp
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fgvc._support.files import sha256, write_atomically, write_record
from fgvc.bundle import MANIFEST_FILE, Bundle, require_utf8
from fgvc.bundle.manifest import Manifest
from fgvc.errors import BundleError

_WORK = ".export.partial"
_OF_THE_SYSTEM = {"lost+found", ".DS_Store"}


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """An empty folder. If `finish` has been called on it, its files then move to `out`."""
    require_utf8(out, "Choose another --out.")
    work, is_new = out / _WORK, not out.exists()
    stage = work / "bundle"
    if not work.is_dir():
        earlier_export(out)  # Not even the lock goes into a folder of the user's.
    work.resolve().mkdir(parents=True, exist_ok=True)
    try:
        # The system releases it however the process ends.
        lock = FileLock(work / "lock").acquire(blocking=False)
    except Timeout as error:
        raise BundleError(
            f"Another export is writing to {out}. Wait for it, or choose another --out."
        ) from error
    with lock:
        _settle(stage, out)  # what a killed export left
        stage.mkdir()
        try:
            yield stage
        finally:
            _settle(stage, out)
            shutil.rmtree(work, ignore_errors=True)
            if is_new:
                with suppress(OSError):  # Unless it holds a bundle by now.
                    out.rmdir()


def earlier_export(out: Path) -> Manifest | None:
    """The bundle that `out` already holds. Anything else there is in the way."""
    if (out / MANIFEST_FILE).is_file():
        return Bundle.open(out).manifest
    if out.is_file() or {path.name for path in out.glob("*")} - {_WORK, *_OF_THE_SYSTEM}:
        raise BundleError(f"{out} is in use and is no bundle. Choose another --out.")
    return None


def copy_sound_files(out: Path, earlier: Manifest, stage: Path) -> set[str]:
    """The names of the bundle's files that are neither missing nor damaged."""
    sound = {n for n, h in earlier.files.items() if (out / n).is_file() and sha256(out / n) == h}
    for name in sound:
        shutil.copyfile(out / name, stage / name)
    return sound


def finish(stage: Path, out: Path, manifest: Manifest) -> None:
    """Once the stage has its manifest, its files reach `out`, if need be in the next export."""
    earlier = earlier_export(out)
    for name in manifest.files.keys() - (earlier.files if earlier else ()):
        if os.path.lexists(out / name):
            raise BundleError(f"{out / name} is not part of the bundle. Move it away.")
    if manifest == earlier:
        write_atomically(stage / MANIFEST_FILE, (out / MANIFEST_FILE).read_bytes())
    else:
        newest = Manifest.model_fields["format_version"].default
        write_record(stage / MANIFEST_FILE, manifest.model_copy(update={"format_version": newest}))


def _settle(stage: Path, out: Path) -> None:
    """Move a finished stage's new and changed files to `out`, the manifest last, and remove it."""
    if (manifest := stage / MANIFEST_FILE).is_file():
        files = [path for path in stage.rglob("*") if path.is_file() and path != manifest]
        for path in *files, manifest:
            target = out / path.relative_to(stage)
            if target.is_file():
                if filecmp.cmp(path, target, shallow=False):
                    continue
                shutil.copymode(target, path)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
    if stage.exists():
        shutil.rmtree(stage)
