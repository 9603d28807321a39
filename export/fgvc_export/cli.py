"""`fgvc-export`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

import fgvc
from fgvc._support import command
from fgvc.errors import FgvcError, RuntimeUnavailableError


def export_command(
    method: Annotated[str | None, Option(help="Export runs/METHOD.")] = None,
    run: Annotated[Path | None, Option(help="Export the run in this folder.")] = None,
    bundle: Annotated[
        Path | None, Option(help="Add a TensorRT engine to this finished bundle.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="The bundle's folder.  [default: models/METHOD]")
    ] = None,
    data: Annotated[
        Path | None, Option(help="Check on these photos rather than the run's held-out ones.")
    ] = None,
    fp16: Annotated[bool, Option("--fp16", help="Also write an FP16 graph, for GPUs.")] = False,
    int8: Annotated[bool, Option("--int8", help="Also write an INT8 graph, for CPUs.")] = False,
    cascade: Annotated[
        bool,
        Option(
            "--cascade",
            help="Answer easy photos with the run's first stage. A run that zooms always does.",
        ),
    ] = False,
    max_drop: Annotated[
        float | None,
        Option(help="Points of top-1 that --int8 and --cascade may cost together.  [default: 1]"),
    ] = None,
    tensorrt: Annotated[
        bool, Option("--tensorrt", help="Build and cache an engine for this GPU.")
    ] = False,
    torch: Annotated[
        bool, Option("--torch", help="As --fp16, and check the torch runtime even without a GPU.")
    ] = False,
) -> None:
    """Strip a run's training-only parts and write a verified bundle.

    \b
    Examples:
      fgvc-export --method dcl --fp16
      fgvc-export --method dcl --int8 --cascade
      fgvc-export --bundle models/dcl --tensorrt
    """
    if [method, run, bundle].count(None) != 2:
        raise FgvcError("Give one of --method NAME, --run DIR and --bundle DIR.")
    if max_drop is not None and not 0 <= max_drop <= 100:
        raise FgvcError(f"--max-drop must be 0 to 100 points, not {max_drop:g}.")
    if bundle:
        if not tensorrt or any((fp16, int8, cascade, torch, out, data, max_drop is not None)):
            raise FgvcError(
                "--bundle takes --tensorrt and nothing else. Other variants are made from the "
                "run: use --run DIR with --out set to the bundle."
            )
        _add_engines(bundle)
        return

    from fgvc_train.methods import method_name

    run = run or Path("runs", method_name(method or ""))
    from fgvc_export.exporting import Formats, export
    from fgvc_train.run import Run

    source = Run.open(run)
    out = out or Path("models", source.config.method)
    export(source, out, Formats(fp16, torch, tensorrt, int8, cascade, max_drop), data)
    print(f"The bundle is in {out}. Next: fgvc-serve {shlex.quote(str(out))}")


def _add_engines(bundle: Path) -> None:
    """Loading builds, checks and caches them. It needs no torch, so it suits a serving machine."""
    with fgvc.load(bundle, runtime="tensorrt") as classifier:
        for runtime in classifier.runtimes.values():
            engine: Path = runtime.engine_path  # type: ignore[attr-defined]
            if not engine.is_file():
                raise RuntimeUnavailableError(f"{engine} could not be written. Make it writable.")
            print(f"The engine is in {engine}.")


def main() -> None:
    command.run(command.application(export_command), extras="export,cpu")
