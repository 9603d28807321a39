"""Guarding a run's folder: nothing is overwritten, and only one command writes to it at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path

from filelock import FileLock, Timeout

from fgvc._support.files import PARTIAL_FILES
from fgvc._support.walking import printable
from fgvc_train.errors import RunError
from fgvc_train.run import CHECKPOINT_FILE, CONFIG_FILE, FIRST_STAGE_FOLDER, WEIGHTS_FILE, Run

_LOCK_FILE = ".lock"


class RunStatus(IntEnum):
    NEW = 0
    CONFIGURED = 1  # The settings and the list of photos are stored.
    STARTED = 2  # There is a checkpoint.
    FINISHED = 3


def run_status(folder: Path, resume: bool) -> RunStatus:
    """Raises if training in `folder` would overwrite something."""
    if folder.is_file():
        raise RunError(f"{folder} is a file. Choose another --out.")
    if printable(str(folder)) != str(folder):  # The weights could be written, but not read.
        raise RunError(
            f"The folder name {printable(str(folder))} is not UTF-8. Choose another --out."
        )
    found = set(folder.glob("*")) - set(folder.glob(PARTIAL_FILES))
    # Our lock is an empty file.
    names = {path.name for path in found if path.name != _LOCK_FILE or path.lstat().st_size}
    if not names:
        return RunStatus.NEW
    if CONFIG_FILE in names and resume:
        if WEIGHTS_FILE in names:
            return RunStatus.FINISHED
        if CHECKPOINT_FILE in names:
            return RunStatus.STARTED
        Run.open(folder)  # It may be another program's file.
        return RunStatus.NEW if names == {CONFIG_FILE} else RunStatus.CONFIGURED
    last = folder / FIRST_STAGE_FOLDER if FIRST_STAGE_FOLDER in names else folder
    unfinished = CONFIG_FILE in names and not (last / WEIGHTS_FILE).exists()
    remedy = "Continue it with --resume, or choose" if unfinished else "Choose"
    raise RunError(f"{folder} is not empty, and will not be overwritten. {remedy} another --out.")


@contextmanager
def lock_folder(folder: Path, resume: bool, expected: RunStatus) -> Iterator[None]:
    """The system releases the lock however the process ends."""
    run_status(folder, resume)  # Not even the lock goes into a folder of the user's.
    folder.mkdir(parents=True, exist_ok=True)
    busy = RunError(f"Another command is writing to {folder}. Stop it, or choose another --out.")
    try:
        lock = FileLock(folder / _LOCK_FILE).acquire(blocking=False)
    except Timeout as error:
        raise busy from error
    with lock:
        if run_status(folder, resume) != expected:  # Reading the photos has taken a while.
            raise busy
        for leftover in folder.rglob(PARTIAL_FILES):
            leftover.unlink()
        if expected == RunStatus.FINISHED:
            (folder / CHECKPOINT_FILE).unlink(missing_ok=True)
        yield
