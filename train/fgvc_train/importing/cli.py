"""`fgvc-import`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from fgvc._support.command import application, run
from fgvc.errors import FgvcError
from fgvc_train.cli import parse_changes


def import_command(
    checkpoint: Annotated[Path, Argument(help="Of the official DCL or Cross-X code, or Hawkeye.")],
    dataset: Annotated[
        Literal["cub", "cars", "aircraft", "dogs", "nabirds"] | None,
        Option(help="The benchmark set that it was trained on."),
    ] = None,
    labels: Annotated[
        Path | None, Option(help="Or your own classes: one a line, in the order of its outputs.")
    ] = None,
    out: Annotated[Path | None, Option(help="The run's folder.  [default: runs/METHOD]")] = None,
    source: Annotated[
        Literal["official", "hawkeye"] | None,
        Option(help="Which code wrote a Cross-X file, where the file does not show it."),
    ] = None,
    set_: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="middle_pool, resize or crop_fraction."),
    ] = None,
) -> None:
    """Make a run of a ResNet-50 checkpoint that you already have.

    \b
    Examples:
      fgvc-import CUB_model.pth --dataset cub
      fgvc-import best_model.pth --labels classes.txt --out runs/parts
    """
    classes = dataset or labels
    if classes is None or (dataset and labels):
        raise FgvcError("A checkpoint does not name its classes. Give --dataset or --labels.")
    from fgvc_train.importing.conversion import import_checkpoint

    folder = import_checkpoint(checkpoint, classes, out, source, parse_changes(set_)).folder
    print(f"The run is in {folder}. Next: fgvc-export --run {shlex.quote(str(folder))} --fp16")


def main() -> None:
    run(application(import_command), extras="train")
