"""The files below a folder, in the order of their names."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

HIDDEN = "It is a hidden or system file."
REPEATED = "It leads to a folder that is read under another name."
_LEFT_BY_SYSTEMS = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "icon\r"}


def walk(
    root: Path, folder: str, tops: Collection[Path], seen: set[Path]
) -> Iterator[tuple[str, str | None]]:
    """Each path from `root`, with any reason to leave it out.

    It follows links, but enters no folder twice: neither one in `seen`, to which it adds, nor one
    that has a name of its own below `tops`, the real paths of all the folders that are walked.
    """
    seen.add(real := (root / folder).resolve())
    try:
        found = entries(real)
    except OSError as error:
        yield folder, f"The folder cannot be read: {error.strerror}."
        return
    for name, is_folder in found:
        path = f"{folder.rstrip('/')}/{name}"
        if not is_visible(name):
            yield path, HIDDEN
        elif not is_folder:
            yield path, None
        elif _is_repeated(real / name, tops, seen):
            yield path, REPEATED
        else:
            yield from walk(root, path, tops, seen)


def _is_repeated(folder: Path, tops: Collection[Path], seen: set[Path]) -> bool:
    real = folder.resolve()
    if real in seen or real in tops:
        return True
    top = next((parent for parent in real.parents if parent in tops), None)
    return real != folder and top is not None and all(map(is_visible, real.relative_to(top).parts))


def entries(folder: Path) -> list[tuple[str, bool]]:
    """Each name, and whether it is a folder. A link that leads nowhere counts as a file."""
    with os.scandir(folder) as found:
        return sorted((e.name, Path(e).is_dir() if e.is_symlink() else e.is_dir()) for e in found)


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LEFT_BY_SYSTEMS


def printable(path: str) -> str:
    """A name that is not UTF-8 shows its stray bytes as escapes."""
    return os.fsencode(path).decode(errors="backslashreplace")
