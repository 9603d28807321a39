"""The progress bar."""

import os

from rich import get_console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


def progress_bar() -> Progress:
    """It shows on a terminal only, and leaves nothing behind."""
    console = get_console()  # One for all, so that a bar can show below another.
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        disable=not console.is_terminal or os.environ.get("RANK", "0") != "0",
        transient=True,
        refresh_per_second=2,
    )
