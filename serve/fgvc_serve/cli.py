"""`fgvc-serve`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import fgvc
from fgvc.command import application, run
from fgvc.errors import FgvcError
from fgvc_serve.settings import DEFAULT_MAX_QUEUE, Limits


def serve_command(
    bundles: Annotated[
        list[str], Argument(metavar="[NAME=]BUNDLE...", help="The first is the default model.")
    ],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    runtime: Annotated[str, Option(help="auto, tensorrt, cuda, torch or cpu.")] = "auto",
    variant: Annotated[str, Option(help="auto, fp32, fp16 or int8.")] = "auto",
    cascade: Annotated[
        bool, Option(help="Let a bundle's first stage, if it has one, answer the easy photos.")
    ] = True,
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:N, or several: cuda:0,1.")] = "auto",
    workers: Annotated[
        int | None,
        Option(min=1, help="Processes that parse and decode.  [default: 1; with a GPU, cores - 2]"),
    ] = None,
    max_batch: Annotated[
        int | None, Option(help="Images run at once.  [default: a few; on a GPU, 32]")
    ] = None,
    max_queue: Annotated[
        int, Option(min=1, help="Images in progress per worker; past it, 503.")
    ] = DEFAULT_MAX_QUEUE,
    max_upload: Annotated[str, Option(help="The size of one image; past it, 413.")] = "64MiB",
) -> None:
    """Serve bundles over HTTP.

    \b
    Examples:
      fgvc-serve models/dcl
      fgvc-serve birds=models/dcl cars=models/cars --port 9000
    """
    limits = Limits(_byte_count(max_upload), max_queue)
    from fgvc_serve.server import serve

    classifiers = {
        name: fgvc.load(
            path,
            runtime=runtime,
            variant=variant,
            cascade=cascade,
            device=device,
            max_batch=max_batch,
        )
        for name, path in _named(bundles).items()
    }
    serve(classifiers, host, port, workers, limits)


def _named(arguments: list[str]) -> dict[str, Path]:
    from fgvc.bundle import Bundle

    folders: dict[str, Path] = {}
    for argument in arguments:
        name, equals, path = argument.partition("=")
        if not equals or Path(argument).is_dir():
            name, path = "", argument
        bundle = Bundle.open(path)
        name = name or bundle.name
        if name in folders:
            raise FgvcError(f"Two models are named '{name}'. Rename one with NAME={path}.")
        folders[name] = bundle.folder
    return folders


def _byte_count(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        count = int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        count = 0
    if count <= 0:
        raise typer.BadParameter(f"'{text}' is no size such as 64MiB.", param_hint="--max-upload")
    return count


def main() -> None:
    run(application(serve_command), extras="serve,cpu")
