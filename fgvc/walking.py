"""The files below a folder, in the order of their names."""

import os
from collections.abc import Iterator
from pathlib import Path

HIDDEN = "It is hidden, or the system's own."
_LEFT_BY_SYSTEMS = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "icon\r"}


def walk(
    root: Path, folder: str, ancestors: frozenset[Path] = frozenset()
) -> Iterator[tuple[str, str | None]]:
    """Each path from `root`, with any reason to leave it out. Follows links, but not in circles."""
    real = (root / folder).resolve()
    if real in ancestors:
        return
    try:
        found = entries(real)
    except OSError as error:
        yield folder, f"The folder cannot be read: {error.strerror}."
        return
    for name, is_folder in found:
        path = f"{folder.rstrip('/')}/{name}"
        if not is_visible(name):
            yield path, HIDDEN
        elif is_folder:
            yield from walk(root, path, ancestors | {real})
        else:
            yield path, None


def entries(folder: Path) -> list[tuple[str, bool]]:
    """Each name, and whether it is a folder. A link that leads nowhere counts as a file."""
    with os.scandir(folder) as found:
        return sorted((e.name, Path(e).is_dir() if e.is_symlink() else e.is_dir()) for e in found)


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LEFT_BY_SYSTEMS


def printable(path: str) -> str:
    """A name that is not UTF-8 shows its stray bytes as escapes."""
    return os.fsencode(path).decode(errors="backslashreplace")
