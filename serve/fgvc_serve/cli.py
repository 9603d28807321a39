"""`fgvc-serve`."""

import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import fgvc
from fgvc._support.command import (
    Cascade,
    Cluster,
    Cpus,
    Device,
    Gpus,
    RuntimeName,
    Variant,
    application,
    run,
)
from fgvc.errors import FgvcError
from fgvc_serve.settings import Access, Limits, LogSettings, Settings

KEY_VARIABLE = "FGVC_API_KEY"


def serve_command(
    bundles: Annotated[
        list[str],
        Argument(
            metavar="[NAME=]BUNDLE...",
            envvar="FGVC_BUNDLES",
            help="The bundles to serve. The first is the default model.",
        ),
    ],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, help="The port to listen on. 0 picks any free port.")
    ] = 8000,
    runtime: RuntimeName = "auto",
    variant: Variant = "auto",
    cascade: Cascade = True,
    device: Device = "auto",
    workers: Annotated[
        int | None,
        Option(
            min=1,
            help="The number of processes that parse requests and decode images.  "
            "[default: 1; with a GPU, cores - 2]",
        ),
    ] = None,
    max_batch: Annotated[
        int | None, Option(help="The most images in one batch.  [default: a few; on a GPU, 32]")
    ] = None,
    compile: Annotated[
        bool, Option(help="On the torch runtime, compile faster kernels at the first start.")
    ] = True,
    max_queue: Annotated[
        int | None,
        Option(
            min=1,
            help="The most images that a worker may have in progress. Further requests get "
            "status 503.  [default: up to 512]",
        ),
    ] = None,
    max_upload: Annotated[
        str | None,
        Option(
            help="The largest file size for one image. Larger ones get status 413.  "
            "[default: up to 64MiB]"
        ),
    ] = None,
    max_megapixels: Annotated[
        float,
        Option(
            min=0.01,
            max=Limits.max_pixels / 1e6,
            help="The most megapixels in one image. Larger ones get status 413.",
        ),
    ] = Limits.max_pixels / 1e6,
    max_buffer: Annotated[
        str | None,
        Option(
            help="The total size of the uploads that a worker may hold. Further uploads get "
            "status 503.  [default: up to 1GiB]"
        ),
    ] = None,
    timeout: Annotated[
        float,
        Option(
            min=0.01,
            max=86_400,
            help="The seconds allowed for an answer, after which the request gets status 504. "
            "New requests get 503 while the queue would take more than half of this time.",
        ),
    ] = Limits.timeout,
    api_key_file: Annotated[
        Path | None, Option(help=f"A file that holds the API key, in place of {KEY_VARIABLE}.")
    ] = None,
    allow_unauthenticated: Annotated[
        bool,
        Option("--allow-unauthenticated", help="Allow serving other machines without an API key."),
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        Option(
            help="A host name that a server without an API key accepts besides localhost, such "
            "as a proxy's public name. Repeat for several."
        ),
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        Option(help="A site whose pages may call this server. Repeat for several."),
    ] = None,
    log_format: Annotated[
        Literal["auto", "json", "text"],
        Option(help="The log's format. auto is text on a terminal, and otherwise json."),
    ] = "auto",
    log_level: Annotated[
        Literal["debug", "info", "error"],
        Option(
            help="Which requests to log. debug logs all, info leaves out successful GETs, and "
            "error logs only the server's own failures."
        ),
    ] = "info",
    ray: Cluster = None,
    cpus: Cpus = 2,
    gpus: Gpus = 0,
    min_replicas: Annotated[
        int, Option(min=1, help="With --ray, the fewest replicas to keep running.")
    ] = 1,
    max_replicas: Annotated[
        int | None,
        Option(
            min=1,
            help="With --ray, the most replicas to run.  [default: as many as fit on the cluster]",
        ),
    ] = None,
) -> None:
    """Serve bundles over HTTP, with a web page at /.

    The limits that you do not set are fitted to the memory that the server may use.

    \b
    Examples:
      fgvc-serve models/dcl
      fgvc-serve birds=models/dcl cars=models/cars --port 9000
      fgvc-serve models/dcl --host 0.0.0.0 --api-key-file key.txt
      fgvc-serve /shared/models/dcl --ray auto --gpus 0.25
    """
    upload = _byte_count(max_upload, "--max-upload") if max_upload else Limits.max_upload
    buffer = _byte_count(max_buffer, "--max-buffer") if max_buffer else None
    flags = {"max_upload": max_upload, "max_buffer": max_buffer, "max_queue": max_queue}
    limits = Limits(
        max_upload=upload,
        max_pixels=round(max_megapixels * 1e6),
        max_queue=max_queue or Limits.max_queue,
        max_buffer=buffer or max(Limits.max_buffer, 16 * upload),
        timeout=timeout,
        explicit=frozenset(name for name, value in flags.items() if value),
    )
    from fgvc_serve.processes.server import serve

    access = _access(host, api_key_file, allow_unauthenticated, allow_host or [], cors_origin or [])
    as_json = log_format == "json" or (log_format == "auto" and not sys.stdout.isatty())
    load = partial(
        fgvc.load,
        runtime=runtime,
        variant=variant,
        cascade=cascade,
        device=device,
        max_batch=max_batch,
        compile=compile,
    )
    loaders = {name: partial(load, path) for name, path in _bundle_folders(bundles).items()}
    settings = Settings(limits, access, LogSettings(as_json, log_level))
    if not ray:
        serve(loaders, (host, port), workers, settings)
        return
    if workers or device != "auto" or (max_replicas or min_replicas) < min_replicas:
        raise FgvcError(
            "With --ray, use --cpus and --gpus in place of --workers and --device. "
            "--max-replicas must be at least --min-replicas."
        )
    from fgvc._support.ray import Share
    from fgvc_serve.processes.ray import serve_on_cluster

    replicas = min_replicas, max_replicas
    serve_on_cluster(loaders, (host, port), settings, ray, Share(cpus, gpus), replicas)


def _access(
    host: str, key_file: Path | None, unauthenticated: bool, names: list[str], origins: list[str]
) -> Access:
    from fgvc_serve.http.access import host_name, is_loopback

    if wrong := [name for name in names if not re.fullmatch(r"[\w.:\[\]-]+", name, re.ASCII)]:
        raise typer.BadParameter(
            f"'{wrong[0]}' is not a host name, such as birds.example.org.",
            param_hint="--allow-host",
        )
    key = key_file.read_text("utf-8-sig", "replace") if key_file else os.environ.get(KEY_VARIABLE)
    if key is not None:
        key = key.strip()
        if not (key and key.isascii() and key.isprintable()):
            raise FgvcError(
                f"{key_file or KEY_VARIABLE} must hold one key, of printable ASCII characters. "
                "Make one with `openssl rand -hex 24`."
            )
    elif not unauthenticated and not is_loopback(host):
        raise FgvcError(
            f"Listening on {host or 'every address'} lets other machines use this server, so it "
            f"needs an API key. Set {KEY_VARIABLE} or --api-key-file, or pass "
            "--allow-unauthenticated."
        )
    hosts = tuple(map(host_name, names))
    return Access(key, unauthenticated, hosts, tuple(origin.rstrip("/") for origin in origins))


def _bundle_folders(arguments: list[str]) -> dict[str, Path]:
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
        folders[name] = bundle.folder.absolute()
    return folders


def _byte_count(text: str, flag: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        count = int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        count = 0
    if count <= 0:
        raise typer.BadParameter(f"'{text}' is not a size, such as 64MiB.", param_hint=flag)
    return count


def main() -> None:
    # Kubernetes sets FGVC_PORT to an address in each pod beside a service named fgvc.
    if os.environ.get("FGVC_PORT", "").startswith("tcp://"):
        del os.environ["FGVC_PORT"]
    run(application(serve_command), extras="serve,cpu", auto_envvar_prefix="FGVC")
