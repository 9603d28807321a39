"""Writing reports into a folder without ever replacing one of the user's own files."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from fgvc._support.files import sha256, write_atomically
from fgvc.errors import FgvcError

# A line for each file that was written, as `sha256sum` prints it. It only grows, so commands that
# run side by side or are killed cannot make it forget one.
_WRITTEN = ".fgvc-written"


def require_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Each of these files must be absent, or exactly as `write_outputs` left it."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise FgvcError(f"{existing} is a file. Name a folder with --out.")
    record = folder / _WRITTEN
    written = record.read_text(errors="replace").splitlines() if record.is_file() else []
    if foreign := [
        name
        for name in names
        if os.path.lexists(path := folder / name)
        and (path.is_symlink() or not path.is_file() or f"{sha256(path)}  {name}" not in written)
    ]:
        raise FgvcError(
            f"{folder} holds {', '.join(foreign)}, which this command did not write or which "
            "was edited since. Nothing was replaced. Move it away, or choose another --out."
        )


def write_outputs(folder: Path, files: Mapping[str, bytes]) -> None:
    require_replaceable(folder, files)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _WRITTEN).open("a") as record:
        record.writelines(f"{hashlib.sha256(c).hexdigest()}  {n}\n" for n, c in files.items())
    for name, content in files.items():
        write_atomically(folder / name, content)
