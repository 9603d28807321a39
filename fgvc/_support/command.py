"""What every command shares: plain output, and failures as messages rather than tracebacks."""

import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from fgvc.errors import FgvcError, install_command
from fgvc.runtimes import RUNTIMES

_PACKAGES = ("fgvc", "fgvc_train", "fgvc_export", "fgvc_serve", "fgvc_bench")

# The options of every command that loads a bundle.
RuntimeName = Annotated[
    str, typer.Option(help=f"The inference engine: auto, {', '.join(RUNTIMES)}.")
]
Variant = Annotated[str, typer.Option(help="The precision: auto, fp32, bf16, fp16 or int8.")]
Cascade = Annotated[
    bool, typer.Option(help="If the bundle has a cascade, let its small model answer easy photos.")
]
Device = Annotated[
    str, typer.Option(help="The device: auto, cpu, cuda, cuda:N, or several GPUs as in cuda:0,1.")
]
# And of those that can run on Ray.
Cluster = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Run on the Ray cluster at this address, or on the local one with auto.",
    ),
]
Cpus = Annotated[
    int, typer.Option(min=1, help="With --ray, the number of CPU cores for each copy of the model.")
]
Gpus = Annotated[
    float,
    typer.Option(
        min=0, max=1, help="With --ray, the fraction of a GPU for each copy of the model."
    ),
]


def application(*commands: Callable[..., None], summary: str | None = None) -> typer.Typer:
    """One function makes a plain command; several make subcommands."""
    app = typer.Typer(
        help=summary,
        add_completion=False,
        no_args_is_help=len(commands) > 1,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in commands:
        app.command()(command)
    return app


def log_to_terminal() -> None:
    for package in _PACKAGES:
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.handlers = [_Printer()]
        logger.propagate = False


def run(app: typer.Typer, extras: str, **settings: str) -> None:
    """Run a command whose libraries come with `extras`."""
    log_to_terminal()
    # A label in another script must not end a command whose output goes to a file.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(**settings)
    except ModuleNotFoundError as error:
        extras = "ray" if error.name == "ray" else extras
        sys.exit(f"Error: {error.name} is not installed. Run {install_command(extras)}.")
    except (FgvcError, OSError) as error:
        sys.exit(f"Error: {error}")


class _Printer(logging.Handler):
    """Looks up `sys.stdout` for each line, because a progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
        print(self.format(record), file=stream, flush=True)
