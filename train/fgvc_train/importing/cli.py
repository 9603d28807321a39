"""`fgvc-import`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from fgvc._support.command import application, run
from fgvc.errors import FgvcError
from fgvc_train.cli import parse_changes


def import_command(
    checkpoint: Annotated[
        Path, Argument(help="A checkpoint from the official DCL or Cross-X code, or from Hawkeye.")
    ],
    dataset: Annotated[
        Literal["cub", "cars", "aircraft", "dogs", "nabirds"] | None,
        Option(help="The benchmark set that the model was trained on."),
    ] = None,
    labels: Annotated[
        Path | None,
        Option(
            help="Instead of --dataset, a text file with one class name on each line, in the "
            "order of the model's outputs."
        ),
    ] = None,
    out: Annotated[
        Path | None, Option(help="The folder to save the run in.  [default: runs/METHOD]")
    ] = None,
    source: Annotated[
        Literal["official", "hawkeye"] | None,
        Option(
            help="The program that wrote a Cross-X checkpoint. It is needed only if the file "
            "does not show it."
        ),
    ] = None,
    set_: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Set middle_pool, resize or crop_fraction to the value that the model was "
            "trained with. You can repeat this option.",
        ),
    ] = None,
) -> None:
    """Convert a ResNet-50 checkpoint of DCL or Cross-X into a run that you can export.

    \b
    Examples:
      fgvc-import CUB_model.pth --dataset cub
      fgvc-import best_model.pth --labels classes.txt --out runs/parts
    """
    classes = dataset or labels
    if classes is None or (dataset and labels):
        raise FgvcError(
            "A checkpoint does not store its class names. Give either --dataset or --labels."
        )
    from fgvc_train.importing.conversion import import_checkpoint

    folder = import_checkpoint(checkpoint, classes, out, source, parse_changes(set_)).folder
    print(f"The run is in {folder}. Next: fgvc-export --run {shlex.quote(str(folder))} --fp16")


def main() -> None:
    run(application(import_command), extras="train")
