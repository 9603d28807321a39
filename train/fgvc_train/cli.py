"""`fgvc-train`."""

import json
import logging
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from fgvc._support.command import application, run
from fgvc_train.methods import METHODS, method_name

logger = logging.getLogger(__name__)


def train_command(
    method: Annotated[str, Option(help=f"One of: {', '.join(METHODS)}.")],
    data: Annotated[Path, Option(help="Class folders, a CSV of path,label, or a benchmark set.")],
    out: Annotated[Path | None, Option(help="The run's folder.  [default: runs/METHOD]")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue an interrupted run.")] = False,
    recipe: Annotated[
        Literal["auto", "paper"] | None,
        Option(help="Fitted to the backbone and machine, or as published.  [default: auto]"),
    ] = None,
    backbone: Annotated[
        str | None, Option(help="A timm model's name.  [default: DINOv2-S]")
    ] = None,
    weights: Annotated[
        str | None,
        Option(help="The backbone's first weights: pretrained (default), none, or a file."),
    ] = None,
    init: Annotated[
        Path | None,
        Option(metavar="RUN", help="Start from this run's backbone. Classes may differ."),
    ] = None,
    size: Annotated[
        int | None, Option(help="The input's side in pixels.  [default: 448; on a CPU, 224]")
    ] = None,
    epochs: Annotated[int | None, Option(help="In total, over the method's phases.")] = None,
    batch_size: Annotated[int | None, Option(help="Photos per step.")] = None,
    accumulate: Annotated[
        int, Option(min=1, help="Take each batch in this many passes, to save memory.")
    ] = 1,
    lr: Annotated[float | None, Option(help="The backbone's learning rate.")] = None,
    seed: Annotated[
        int | None, Option(min=0, max=2**32, help="For the split and the training.  [default: 0]")
    ] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    resize: Annotated[
        Literal["crop", "squash", "pad"] | None, Option(help="How a photo is made square.")
    ] = None,
    balance: Annotated[
        bool, Option("--balance", help="Count rare classes as much as common ones.")
    ] = False,
    cascade: Annotated[
        bool, Option("--cascade", help="Also train a cheap first stage, for easy photos.")
    ] = False,
    set_: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change the recipe or a method's setting."),
    ] = None,
) -> None:
    """Train a classifier on labelled photos.

    \b
    Examples:
      fgvc-train --method dcl --data birds/
      fgvc-train --method dcl --data birds/ --resume
      torchrun --nproc-per-node gpu -m fgvc_train --method crossx --data labels.csv
    """
    method = method_name(method)
    flags = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "resize": resize}
    flags["balance"] = balance or None
    changes = parse_changes(set_) | {
        key: value for key, value in flags.items() if value is not None
    }
    from fgvc_train.config.request import TrainingRequest
    from fgvc_train.training import train

    folder = out or Path("runs", method)
    choices = backbone, size, weights, recipe, changes, seed, device, resume, cascade
    train(TrainingRequest(method, data, folder, *choices, init, accumulate))
    source = f"--run {shlex.quote(str(out))}" if out else f"--method {method}"
    formats = "--fp16 --cascade" if cascade else "--fp16"
    logger.info("The run is in %s. Next: fgvc-export %s %s", folder, source, formats)


def parse_changes(assignments: list[str] | None) -> dict[str, Any]:
    """A value is JSON, such as 0.5, true or [0.7,1], or else a word."""
    changes = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise typer.BadParameter(f"'{assignment}' is not KEY=VALUE.", param_hint="--set")
        try:
            changes[key.replace("-", "_")] = json.loads(value)
        except ValueError:
            changes[key.replace("-", "_")] = value
    return changes


def main() -> None:
    run(application(train_command), extras="train")
