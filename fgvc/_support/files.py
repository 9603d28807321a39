"""Stored files: hashes, writes that are whole or absent, and versioned records."""

import errno
import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import BinaryIO, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from fgvc.errors import FgvcError, invalid_fields


class Record(BaseModel):
    """An immutable value that is stored as JSON and refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


R = TypeVar("R", bound=Record)

# What a write leaves behind when its process is killed.
PARTIAL_FILES = f".*.{8 * '[0-9a-f]'}.partial"


def open_regular(path: Path) -> BinaryIO:
    """Opening a named pipe or reading a device could wait for ever."""
    if path.is_fifo() or path.is_char_device():
        raise OSError(errno.EINVAL, "It is a pipe or a device", str(path))
    return path.open("rb")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hidden_sibling(path: Path) -> Path:
    """An unused name on the same file system, from which a rename is atomic."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_atomically(path: Path, content: bytes) -> None:
    """Whatever interrupts this, `path` holds either its old content or all of the new."""
    partial = hidden_sibling(path)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_record(path: Path, record: BaseModel) -> None:
    write_atomically(path, record.model_dump_json(indent=2).encode() + b"\n")


def read_versioned(path: Path, kind: type[R], failure: type[FgvcError]) -> R:
    """Read a record whose `format_version` field defaults to the newest that we know."""
    newest = kind.model_fields["format_version"].default
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] > newest:
            raise failure(
                f"{path} has format {fields['format_version']}, but this fgvc reads formats up "
                f"to {newest}. Upgrade fgvc."
            )
        return kind.model_validate(fields)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = invalid_fields(error) if isinstance(error, ValidationError) else repr(error)
        raise failure(f"{path} is damaged ({cause}). Restore it from a copy.") from error
