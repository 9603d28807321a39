"""Who may write to a run's folder: nothing is overwritten, and only one training runs in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path

from filelock import FileLock, Timeout

from fgvc._support.files import PARTIAL_FILES
from fgvc._support.walking import printable
from fgvc_train.errors import RunError
from fgvc_train.run import CHECKPOINT_FILE, CONFIG_FILE, WEIGHTS_FILE, Run

_LOCK_FILE = ".lock"


class Stage(IntEnum):
    NEW = 0
    CONFIGURED = 1
    BEGUN = 2
    FINISHED = 3


def stage_of(folder: Path, resume: bool) -> Stage:
    """Raises if what `folder` holds is in the way."""
    if folder.is_file():
        raise RunError(f"{folder} is a file. Choose another --out.")
    if printable(str(folder)) != str(folder):  # The weights could be written, but not read.
        raise RunError(f"The name {printable(str(folder))} is not UTF-8. Choose another --out.")
    found = set(folder.glob("*")) - set(folder.glob(PARTIAL_FILES))
    # Our lock is an empty file.
    names = {path.name for path in found if path.name != _LOCK_FILE or path.lstat().st_size}
    if not names:
        return Stage.NEW
    if CONFIG_FILE in names and resume:
        if WEIGHTS_FILE in names:
            return Stage.FINISHED
        if CHECKPOINT_FILE in names:
            return Stage.BEGUN
        Run.open(folder)  # It may be another program's file.
        return Stage.NEW if names == {CONFIG_FILE} else Stage.CONFIGURED
    unfinished = CONFIG_FILE in names and WEIGHTS_FILE not in names
    remedy = "Continue it with --resume, or choose" if unfinished else "Choose"
    raise RunError(f"{folder} is not empty, and will not be overwritten. {remedy} another --out.")


@contextmanager
def claim(folder: Path, resume: bool, expected: Stage) -> Iterator[None]:
    """The system releases the lock however the process ends."""
    stage_of(folder, resume)  # Not even the lock goes into a folder of the user's.
    folder.mkdir(parents=True, exist_ok=True)
    busy = RunError(f"Another command is at work in {folder}. Stop it, or choose another --out.")
    try:
        lock = FileLock(folder / _LOCK_FILE).acquire(blocking=False)
    except Timeout as error:
        raise busy from error
    with lock:
        if stage_of(folder, resume) != expected:  # Reading the photos has taken a while.
            raise busy
        for leftover in folder.rglob(PARTIAL_FILES):
            leftover.unlink()
        if expected == Stage.FINISHED:
            (folder / CHECKPOINT_FILE).unlink(missing_ok=True)
        yield
