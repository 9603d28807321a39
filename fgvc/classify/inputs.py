"""Listing the files to classify, from the paths on the command line."""

import mimetypes
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fgvc._support.walking import HIDDEN, REPEATED, walk
from fgvc.errors import FgvcError

_TYPES = mimetypes.MimeTypes().types_map[True]  # Python's own table, the same on every machine
_SIDECARS = {".xmp", ".aae", ".jsonl", ".md"}


class InputFile(NamedTuple):
    path: str
    # It was found in a folder and its extension is not an image's, so it may be skipped.
    optional: bool = False
    problem: str | None = None


def find_files(paths: Sequence[Path], outputs: Collection[Path] = ()) -> Iterator[InputFile]:
    """Yield each file once, even if `paths` overlap. The job's own `outputs` are left out."""
    if missing := [path for path in paths if not path.exists()]:
        raise FgvcError(f"{missing[0]} does not exist. Name photos, or folders of them.")
    named: dict[Path, Path] = {}
    for path in paths:
        named.setdefault(
            path.resolve() if path.is_dir() else path.parent.resolve() / path.name, path
        )
    left_out = frozenset({*named, *(path.resolve() for path in outputs)})
    seen: set[Path] = set()
    for real, path in named.items():
        if not path.is_dir():
            yield InputFile(path.as_posix())
            continue
        for file, problem in walk(Path(), path.as_posix(), left_out, seen):
            within = real / file.removeprefix(path.as_posix()).lstrip("/")
            if problem not in (HIDDEN, REPEATED) and (problem or within not in left_out):
                yield InputFile(
                    file.removeprefix("./"), _is_other_type(within.suffix.lower()), problem
                )


def _is_other_type(suffix: str) -> bool:
    return suffix in _SIDECARS or not _TYPES.get(suffix, "image/").startswith("image/")
