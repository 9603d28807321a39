"""`fgvc-train`."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from fgvc.command import application, run
from fgvc_train.methods import METHODS, method_name

DEFAULT_BACKBONE = "resnet50.tv_in1k"
DEFAULT_SIZE = 448


def train_command(
    method: Annotated[str, Option(help=f"One of: {', '.join(METHODS)}.")],
    data: Annotated[Path, Option(help="Class folders, train/val/test above them, or CUB.")],
    out: Annotated[Path | None, Option(help="The run's folder.  [default: runs/METHOD]")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue an interrupted run.")] = False,
    recipe: Annotated[
        Literal["auto", "paper"], Option(help="Tuned for short runs, or as published.")
    ] = "auto",
    backbone: Annotated[str, Option(help="A timm model's name.")] = DEFAULT_BACKBONE,
    weights: Annotated[
        str, Option(help="The backbone's first weights: pretrained, none, or a file.")
    ] = "pretrained",
    size: Annotated[int, Option(help="The input's side in pixels.")] = DEFAULT_SIZE,
    epochs: Annotated[int | None, Option(help="In total, over the method's phases.")] = None,
    batch_size: Annotated[int | None, Option(help="Photos per step.")] = None,
    lr: Annotated[float | None, Option(help="The backbone's learning rate.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32, help="For the split and the training.")] = 0,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    resize: Annotated[
        Literal["crop", "squash", "pad"] | None, Option(help="How a photo is made square.")
    ] = None,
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
      fgvc-train --method dcl --data birds/ --backbone resnet18.tv_in1k --size 224 --epochs 12
    """
    method = method_name(method)
    flags = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "resize": resize}
    changes = parse_changes(set_) | {
        key: value for key, value in flags.items() if value is not None
    }
    from fgvc_train.training import TrainingRequest, train

    folder = out or Path("runs", method)
    choices = backbone, size, weights, recipe, changes, seed, device, resume, cascade
    train(TrainingRequest(method, data, folder, *choices))
    source = f"--run {shlex.quote(str(out))}" if out else f"--method {method}"
    formats = "--fp16 --cascade" if cascade else "--fp16"
    print(f"The run is in {folder}. Next: fgvc-export {source} {formats}")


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
