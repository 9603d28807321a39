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
    method: Annotated[str, Option(help=f"The method to train: {', '.join(METHODS)}.")],
    data: Annotated[
        Path,
        Option(
            help="The labelled photos: a folder with a subfolder for each class, a CSV file with "
            "the columns path and label, or a benchmark set such as CUB-200-2011."
        ),
    ],
    out: Annotated[
        Path | None, Option(help="The folder to save the run in.  [default: runs/METHOD]")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue an interrupted run.")] = False,
    recipe: Annotated[
        Literal["auto", "paper"] | None,
        Option(
            help="The hyperparameters. auto chooses them for your backbone, device and data, and "
            "paper follows the method's published schedule.  [default: auto]"
        ),
    ] = None,
    backbone: Annotated[
        str | None,
        Option(help="The name of a timm model to use as the backbone.  [default: DINOv2-S]"),
    ] = None,
    weights: Annotated[
        str | None,
        Option(
            help="The backbone's initial weights: pretrained, none for random weights, or the "
            "path of a file.  [default: pretrained]"
        ),
    ] = None,
    init: Annotated[
        Path | None,
        Option(
            metavar="RUN",
            help="Start from the trained backbone of the run in this folder. Its classes may "
            "differ from yours.",
        ),
    ] = None,
    size: Annotated[
        int | None,
        Option(help="The side of the square input in pixels.  [default: 448, or 224 on a CPU]"),
    ] = None,
    epochs: Annotated[
        int | None, Option(help="The number of epochs, in total over all of the method's phases.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="The number of photos in each optimiser step.")
    ] = None,
    accumulate: Annotated[
        int,
        Option(
            min=1,
            help="Accumulate each batch's gradients over this many passes, to use less memory.",
        ),
    ] = 1,
    lr: Annotated[float | None, Option(help="The backbone's learning rate.")] = None,
    seed: Annotated[
        int | None,
        Option(
            min=0,
            max=2**32,
            help="The random seed for the validation split and for training.  [default: 0]",
        ),
    ] = None,
    device: Annotated[
        str, Option(help="The device to train on: auto, cpu, cuda or cuda:N.")
    ] = "auto",
    resize: Annotated[
        Literal["zoom", "crop", "squash", "pad"] | None,
        Option(
            help="How to make a photo square: find the subject and zoom in on it, crop its centre, "
            "squash it, or pad it.  [default: zoom with a pretrained ViT, else crop]"
        ),
    ] = None,
    balance: Annotated[
        bool, Option("--balance", help="Give rare classes as much weight as common ones.")
    ] = False,
    cascade: Annotated[
        bool,
        Option(
            "--cascade",
            help="Also train a cascade's first stage: a cheaper model that answers the easy "
            "photos by itself. A model that zooms always has one.",
        ),
    ] = False,
    set_: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change a hyperparameter or one of the method's settings, as in "
            "--set flip=false. You can repeat this option.",
        ),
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
            raise typer.BadParameter(
                f"'{assignment}' must have the form KEY=VALUE.", param_hint="--set"
            )
        try:
            changes[key.replace("-", "_")] = json.loads(value)
        except ValueError:
            changes[key.replace("-", "_")] = value
    return changes


def main() -> None:
    run(application(train_command), extras="train")
