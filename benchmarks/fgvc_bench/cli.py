"""`fgvc-bench` and `fgvc-demo`."""

import sys
from enum import StrEnum
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Option

from fgvc import command
from fgvc.errors import FgvcError
from fgvc.machine import usable_cores
from fgvc_train.methods import PAPER_BACKBONE, PAPER_SIZE

Backbone = Annotated[str, Option(help="A timm model's name.")]
Size = Annotated[int, Option(min=16, help="The input's side in pixels.")]
MethodName = Annotated[str, Option(help="The method to measure.")]
Runtimes = Annotated[
    list[str] | None, Option(help="Repeat for several.  [default: all that start here]")
]
Batches = Annotated[list[int] | None, Option(min=1, help="Repeat for several.  [default: 1, 4]")]
Seconds = Annotated[float, Option(min=0.1, max=3600, help="For each row or round.")]
Rounds = Annotated[int, Option(min=1, max=100, help="Of each rival.")]
Reports = Annotated[Path, Option(help="The folder for the report.")]

REPORTS = Path("reports")
_BATCHES = [1, 4]


def overhead(
    backbone: Backbone = PAPER_BACKBONE,
    size: Size = PAPER_SIZE,
    runtime: Runtimes = None,
    batch: Batches = None,
    seconds: Seconds = 60,
    out: Reports = REPORTS,
) -> None:
    """Test DCL's claim that it costs nothing at inference."""
    from fgvc_bench import overhead as test
    from fgvc_bench.report import publish
    from fgvc_bench.subjects import formats_for, targets

    chosen = targets(runtime)
    with TemporaryDirectory() as scratch:
        rivals = test.make_rivals(Path(scratch), backbone, size, formats_for(chosen))
        timed = test.compare_time(rivals, chosen, batch or _BATCHES, seconds)
        sections = [test.compare_structure(rivals), timed]
    publish("overhead", sections, out)
    verdict = test.overall(section.verdict for section in sections)
    print(f"Zero overhead: {verdict}.")
    if verdict == "refuted":
        sys.exit(1)


def latency(
    method: MethodName = "dcl",
    backbone: Backbone = PAPER_BACKBONE,
    size: Size = PAPER_SIZE,
    runtime: Runtimes = None,
    batch: Batches = None,
    seconds: Seconds = 30,
    out: Reports = REPORTS,
) -> None:
    """Time each runtime beside PyTorch eager."""
    from fgvc_bench.latency import measure_latency
    from fgvc_bench.report import publish
    from fgvc_bench.subjects import brief_bundle, formats_for, run_of, targets

    chosen = targets(runtime)
    with TemporaryDirectory() as scratch:
        bundle = brief_bundle(Path(scratch), method, backbone, size, formats_for(chosen))
        section = measure_latency(run_of(bundle), bundle, chosen, batch or _BATCHES, seconds)
    publish("latency", [section], out)


def load(
    bundle: Annotated[
        Path | None, Option(help="Serve this.  [default: DCL with random weights]")
    ] = None,
    data: Annotated[
        Path | None, Option(help="Upload these photos.  [default: generated, 500 x 375]")
    ] = None,
    backbone: Backbone = PAPER_BACKBONE,
    size: Size = PAPER_SIZE,
    runtime: Annotated[str, Option(help="As for fgvc-serve.")] = "auto",
    workers: Annotated[
        list[int] | None, Option(min=1, help="Repeat for several.  [default: the server's]")
    ] = None,
    seconds: Seconds = 15,
    rounds: Rounds = 3,
    out: Reports = REPORTS,
) -> None:
    """Saturate a server on loopback, beside the bare model."""
    from fgvc.bundle import Bundle
    from fgvc_bench.interfaces import measure_interfaces
    from fgvc_bench.load import measure_feeding, measure_load
    from fgvc_bench.report import publish
    from fgvc_bench.subjects import brief_bundle, formats_for, targets
    from fgvc_bench.uploads import generated_uploads, uploads_from

    bodies = uploads_from(data) if data else generated_uploads()
    with TemporaryDirectory() as scratch:
        if bundle:
            served = Bundle.open(bundle)
        else:
            formats = formats_for(targets(None if runtime == "auto" else [runtime]))
            served = brief_bundle(Path(scratch), "dcl", backbone, size, formats)
        sections = measure_load(served, runtime, bodies, workers or [None], seconds, rounds)
        sections += measure_interfaces(served, runtime, bodies, seconds)
        counts = workers or sorted({1, ceil(usable_cores() / 2), usable_cores()})
        sections.append(measure_feeding(served, bodies, counts, seconds / 2))
    publish("load", sections, out)


def stress(
    bundle: Annotated[
        Path | None, Option(help="Overload this.  [default: DCL with random weights]")
    ] = None,
    backbone: Backbone = PAPER_BACKBONE,
    size: Size = PAPER_SIZE,
    seconds: Annotated[float, Option(min=4, max=600, help="Of each overload.")] = 12,
    rounds: Rounds = 3,
    requests: Annotated[int, Option(min=0, help="For endurance; 0 leaves that out.")] = 200_000,
    files: Annotated[int, Option(min=0, help="For fgvc-classify; 0 leaves that out.")] = 100_000,
    out: Reports = REPORTS,
) -> None:
    """Overload a server on loopback, and watch its memory under long use and large uploads."""
    from fgvc.bundle import Bundle
    from fgvc_bench import stress as measure
    from fgvc_bench.client import client_processes, process_pool
    from fgvc_bench.free import free_bundle
    from fgvc_bench.report import publish
    from fgvc_bench.subjects import brief_bundle
    from fgvc_bench.uploads import generated_uploads
    from fgvc_export.exporting import Formats

    with TemporaryDirectory() as name, process_pool(client_processes()) as pool:
        scratch = Path(name)
        tiny = free_bundle(scratch / "tiny", 64)
        served = (
            Bundle.open(bundle)
            if bundle
            else brief_bundle(scratch, "dcl", backbone, size, Formats())
        )
        sections = [measure.measure_overload(pool, served, generated_uploads(), seconds, rounds)]
        sections.append(measure.measure_large_uploads(free_bundle(scratch / "free", size)))
        sections += [measure.measure_endurance(pool, tiny, requests, scratch)] if requests else []
        sections += [measure.measure_folders(tiny, files, scratch)] if files else []
    publish("stress", sections, out)


class Case(StrEnum):
    fp32 = "fp32"
    trained = "trained"
    free = "free"


def peers(
    run: Annotated[Path | None, Option(help="A run, for the case `trained`.")] = None,
    bundle: Annotated[Path | None, Option(help="That run's bundle.")] = None,
    case: Annotated[
        list[Case] | None, Option(help="Repeat for several.  [default: all that can run]")
    ] = None,
    backbone: Backbone = PAPER_BACKBONE,
    size: Size = PAPER_SIZE,
    seconds: Seconds = 8,
    rounds: Rounds = 3,
    out: Reports = REPORTS,
) -> None:
    """Race fgvc against LitServe on the CPU: in FP32, with your bundle, and with no model."""
    cases = case or [choice for choice in Case if run or bundle or choice != Case.trained]
    if Case.trained in cases and not (run and bundle):
        raise FgvcError("The case `trained` needs both --run DIR and --bundle DIR.")
    from fgvc.bundle import Bundle
    from fgvc_bench.client import client_processes, process_pool
    from fgvc_bench.peers import Race
    from fgvc_bench.report import publish
    from fgvc_bench.subjects import brief_bundle, run_of
    from fgvc_export.exporting import Formats
    from fgvc_train.run import Run

    with TemporaryDirectory() as scratch, process_pool(client_processes()) as pool:
        race, sections = Race(pool, seconds, rounds), []
        if Case.trained in cases and run and bundle:
            sections.append(race.trained(Run.open(run), Bundle.open(bundle), Path(scratch)))
        if Case.fp32 in cases:
            made = brief_bundle(Path(scratch), "dcl", backbone, size, Formats())
            sections.append(race.exact(run_of(made), made))
        if Case.free in cases:
            sections += race.free(size, Path(scratch))
    publish("peers", sections, out)


def methods(
    data: Annotated[Path, Option(help="Labelled photos with a test split.")],
    method: Annotated[list[str] | None, Option(help="Repeat for several.  [default: all]")] = None,
    backbone: Backbone = "resnet18.tv_in1k",
    size: Size = 224,
    epochs: Annotated[int, Option(min=1, help="For each method.")] = 12,
    weights: Annotated[str, Option(help="As for fgvc-train.")] = "pretrained",
    out: Annotated[Path, Option(help="The folder for the report, runs and bundles.")] = REPORTS,
) -> None:
    """Train, export and score the methods on one budget. Run it again to continue."""
    from fgvc_bench.methods import Budget, compare_methods
    from fgvc_bench.report import publish

    budget = Budget(data, backbone, size, epochs, weights)
    publish("methods", compare_methods(method, budget, out / "methods"), out)


def training(
    backbone: Backbone = PAPER_BACKBONE,
    size: Size = PAPER_SIZE,
    photos: Annotated[int, Option(min=32, help="In an epoch; on a GPU, 2,048 or more.")] = 128,
    files: Annotated[int, Option(min=0, help="The most to scan; 0 leaves that out.")] = 200_000,
    rounds: Rounds = 3,
    out: Reports = REPORTS,
) -> None:
    """Race training against a plain timm loop, and time the scanning of large folders."""
    from fgvc_bench.report import publish
    from fgvc_bench.scanning import measure_scanning
    from fgvc_bench.training import race_training

    with TemporaryDirectory() as scratch:
        sections = [race_training(Path(scratch), backbone, size, photos, rounds)]
        sections += [measure_scanning(Path(scratch), files)] if files else []
    publish("training", sections, out)


def gpu(
    backbone: Backbone = PAPER_BACKBONE,
    size: Size = PAPER_SIZE,
    minutes: Annotated[float, Option(min=1, help="Steps that do not fit are left out.")] = 8,
    out: Reports = REPORTS,
) -> None:
    """Prove a GPU machine: train, export, check, time and serve. Needs no data or network."""
    from fgvc_bench.gpu import prove_gpu
    from fgvc_bench.report import publish

    with TemporaryDirectory() as scratch:
        # Half a minute is kept for starting up and for the report.
        proof = prove_gpu(Path(scratch), backbone, size, 60 * minutes - 30)
    publish("gpu", proof.sections, out)
    if not proof.passed:
        sys.exit(1)


def report(out: Annotated[Path, Option(help="The reports' folder.")] = REPORTS) -> None:
    """Gather the reports into one HTML page with charts."""
    from fgvc_bench.page import write_page

    print(f"Written to {write_page(out)}")


def demo(
    data: Annotated[
        Path | None, Option(help="Your own labelled photos.  [default: drawn birds]")
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="For the server.")] = 8000,
    weights: Annotated[str, Option(help="As for fgvc-train.")] = "pretrained",
) -> None:
    """Train, export and serve a small DCL model in ./demo, and test its zero-overhead claim.

    \b
    Examples:
      fgvc-demo
      fgvc-demo --data photos/ --port 9000
    """
    from fgvc_bench.demo import run_demo

    run_demo(data, port, weights)


def main() -> None:
    summary = """Measure fgvc. Each command writes a report as Markdown and JSON.

    \b
    Examples:
      fgvc-bench overhead
      fgvc-bench load --bundle models/dcl --data photos/
    """
    commands = overhead, latency, load, stress, peers, methods, training, gpu, report
    app = command.application(*commands, summary=summary)
    command.run(app, extras="bench,cpu")


def demo_main() -> None:
    command.run(command.application(demo), extras="bench,cpu")
