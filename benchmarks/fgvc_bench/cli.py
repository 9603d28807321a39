"""`fgvc-bench` and `fgvc-demo`."""

import sys
from collections.abc import Callable, Sequence
from enum import StrEnum
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fgvc._support import command
from fgvc._support.machine import usable_cores
from fgvc.errors import FgvcError
from fgvc_train.methods import PAPER_BACKBONE, PAPER_SIZE

if TYPE_CHECKING:
    from fgvc_bench.report import Section

Backbone = Annotated[str, Option(help="A timm model's name.")]
Size = Annotated[int, Option(min=16, help="The input's side in pixels.")]
AnyBackbone = Annotated[
    str | None, Option(help="A timm model's name.  [default: that of fgvc-train]")
]
AnySize = Annotated[
    int | None,
    Option(min=16, help="The input's side.  [default: that of fgvc-train; with --backbone, 448]"),
]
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
    backbone: AnyBackbone = None,
    size: AnySize = None,
    runtime: Runtimes = None,
    batch: Batches = None,
    seconds: Annotated[
        float, Option(min=0.1, max=3600, help="The most for a row; on a CPU, of CPU time.")
    ] = 240,
    out: Reports = REPORTS,
) -> None:
    """Test DCL's claim that it costs nothing at inference."""
    from fgvc_bench.models.subjects import formats_for, model_or_default, targets
    from fgvc_bench.suites import overhead as test

    publish, chosen = _publisher("overhead", out), targets(runtime)
    with TemporaryDirectory() as scratch:
        model = model_or_default(backbone, size)
        rivals = test.make_rivals(Path(scratch), *model, formats_for(chosen))
        timed = test.compare_time(rivals, chosen, batch or _BATCHES, seconds)
        sections = [test.compare_structure(rivals), timed]
    publish(sections)
    verdict = test.overall(section.verdict for section in sections)
    print(f"Zero overhead: {verdict}.")
    if verdict == "refuted":
        sys.exit(1)


def latency(
    method: MethodName = "dcl",
    backbone: AnyBackbone = None,
    size: AnySize = None,
    runtime: Runtimes = None,
    batch: Batches = None,
    seconds: Seconds = 30,
    out: Reports = REPORTS,
) -> None:
    """Time each runtime beside PyTorch eager and, on a GPU, beside compiled PyTorch."""
    from fgvc_bench.models.subjects import (
        brief_bundle,
        formats_for,
        model_or_default,
        run_of,
        targets,
    )
    from fgvc_bench.suites.compiled import race_compiled
    from fgvc_bench.suites.latency import measure_latency

    publish, chosen = _publisher("latency", out), targets(runtime)
    with TemporaryDirectory() as scratch:
        model = model_or_default(backbone, size)
        bundle = brief_bundle(Path(scratch), method, *model, formats_for(chosen))
        sections = [measure_latency(run_of(bundle), bundle, chosen, batch or _BATCHES, seconds)]
        if on_gpu := list(dict.fromkeys(target.runtime for target in chosen if target.on_gpu)):
            sections.append(race_compiled(run_of(bundle), bundle, on_gpu, seconds / 10))
    publish(sections)


def load(
    bundle: Annotated[
        Path | None, Option(help="Serve this.  [default: DCL with random weights]")
    ] = None,
    data: Annotated[
        Path | None, Option(help="Upload these photos.  [default: generated, 500 x 375]")
    ] = None,
    backbone: AnyBackbone = None,
    size: AnySize = None,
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
    from fgvc_bench.harness.uploads import generated_uploads, uploads_from
    from fgvc_bench.models.subjects import brief_bundle, formats_for, model_or_default, targets
    from fgvc_bench.suites.interfaces import measure_interfaces
    from fgvc_bench.suites.load import measure_feeding, measure_load

    publish = _publisher("load", out)
    bodies = uploads_from(data) if data else generated_uploads()
    with TemporaryDirectory() as scratch:
        if bundle:
            served = Bundle.open(bundle)
        else:
            formats = formats_for(targets(None if runtime == "auto" else [runtime]))
            served = brief_bundle(Path(scratch), "dcl", *model_or_default(backbone, size), formats)
        sections = measure_load(served, runtime, bodies, workers or [None], seconds, rounds)
        sections += measure_interfaces(served, runtime, bodies, seconds)
        counts = workers or sorted({1, ceil(usable_cores() / 2), usable_cores()})
        sections.append(measure_feeding(served, bodies, counts, seconds / 2))
    publish(sections)


def stress(
    bundle: Annotated[
        Path | None, Option(help="Overload this.  [default: DCL with random weights]")
    ] = None,
    backbone: AnyBackbone = None,
    size: AnySize = None,
    seconds: Annotated[float, Option(min=4, max=600, help="Of each overload.")] = 12,
    rounds: Rounds = 3,
    requests: Annotated[int, Option(min=0, help="For endurance; 0 leaves that out.")] = 200_000,
    files: Annotated[int, Option(min=0, help="For fgvc-classify; 0 leaves that out.")] = 100_000,
    out: Reports = REPORTS,
) -> None:
    """Overload a server on loopback, and watch its memory under long use and large uploads."""
    from fgvc.bundle import Bundle
    from fgvc_bench.harness.client import client_processes, process_pool
    from fgvc_bench.harness.uploads import generated_uploads
    from fgvc_bench.models.free import free_bundle
    from fgvc_bench.models.subjects import brief_bundle, model_or_default
    from fgvc_bench.suites import stress as measure
    from fgvc_export.exporting import Formats

    publish = _publisher("stress", out)
    backbone, size = model_or_default(backbone, size, on_gpu=False)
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
    publish(sections)


class Case(StrEnum):
    default = "default"
    trained = "trained"
    fp32 = "fp32"
    free = "free"


def peers(
    run: Annotated[Path | None, Option(help="A run, for the case `trained`.")] = None,
    bundle: Annotated[Path | None, Option(help="That run's bundle.")] = None,
    case: Annotated[
        list[Case] | None,
        Option(help="Repeat for several.  [default: `trained` or else `default`, and the rest]"),
    ] = None,
    backbone: AnyBackbone = None,
    size: AnySize = None,
    seconds: Seconds = 8,
    rounds: Rounds = 3,
    out: Reports = REPORTS,
) -> None:
    """Race fgvc against LitServe on the CPU: the default model or yours, in FP32, and no model."""
    cases = case or [Case.trained if run or bundle else Case.default, Case.fp32, Case.free]
    if Case.trained in cases and not (run and bundle):
        raise FgvcError("The case `trained` needs both --run DIR and --bundle DIR.")
    from fgvc.bundle import Bundle
    from fgvc_bench.harness.client import client_processes, process_pool
    from fgvc_bench.models.subjects import brief_bundle, model_or_default, run_of
    from fgvc_bench.suites.peers import Race
    from fgvc_export.exporting import Formats
    from fgvc_train.run import Run

    publish, model = _publisher("peers", out), model_or_default(backbone, size, on_gpu=False)
    with TemporaryDirectory() as name, process_pool(client_processes()) as pool:
        race, scratch, sections = Race(pool, seconds, rounds), Path(name), list["Section"]()
        if Case.default in cases or Case.fp32 in cases:
            # Random weights have no accuracy to lose.
            formats = Formats(int8=Case.default in cases, max_drop=100)
            made = brief_bundle(scratch, "dcl", *model, formats)
        if Case.default in cases:
            sections += race.on_cpu(run_of(made), made, scratch, scored=False)
        if Case.trained in cases and run and bundle:
            sections += race.on_cpu(Run.open(run), Bundle.open(bundle), scratch, scored=True)
        if Case.fp32 in cases:
            sections.append(race.exact(run_of(made), made))
        if Case.free in cases:
            sections += race.free(size or PAPER_SIZE, scratch)
    publish(sections)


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
    from fgvc_bench.suites.methods import Budget, compare_methods

    publish = _publisher("methods", out)
    budget = Budget(data, backbone, size, epochs, weights)
    publish(compare_methods(method, budget, out / "methods"))


def training(
    backbone: Backbone = PAPER_BACKBONE,
    size: Size = PAPER_SIZE,
    photos: Annotated[int, Option(min=32, help="In an epoch; on a GPU, 2,048 or more.")] = 128,
    files: Annotated[int, Option(min=0, help="The most to scan; 0 leaves that out.")] = 200_000,
    rounds: Rounds = 3,
    out: Reports = REPORTS,
) -> None:
    """Race training against a plain timm loop, and time the scanning of large folders."""
    from fgvc_bench.suites.scanning import measure_scanning
    from fgvc_bench.suites.training import race_training

    publish = _publisher("training", out)
    with TemporaryDirectory() as scratch:
        sections = [race_training(Path(scratch), backbone, size, photos, rounds)]
        sections += [measure_scanning(Path(scratch), files)] if files else []
    publish(sections)


def gpu(
    backbone: AnyBackbone = None,
    size: AnySize = None,
    minutes: Annotated[float, Option(min=1, help="Steps that do not fit are left out.")] = 8,
    out: Reports = REPORTS,
) -> None:
    """Prove a GPU machine: train, export, check, and race the peers. Needs no data or network."""
    from fgvc_bench.models.subjects import model_or_default
    from fgvc_bench.suites.gpu import prove_gpu

    publish, model = _publisher("gpu", out), model_or_default(backbone, size, on_gpu=True)
    with TemporaryDirectory() as scratch:
        # Half a minute is kept for starting up and for the report.
        proof = prove_gpu(Path(scratch), *model, 60 * minutes - 30)
    publish(proof.sections)
    if not proof.passed:
        sys.exit(1)


def report(out: Annotated[Path, Option(help="The reports' folder.")] = REPORTS) -> None:
    """Gather the reports into one HTML page with charts."""
    from fgvc_bench.report.page import write_page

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


def _publisher(benchmark: str, out: Path) -> "Callable[[Sequence[Section]], None]":
    """Refuses now, rather than after the work, if the report would replace someone's file."""
    from fgvc._support.reports import require_replaceable
    from fgvc_bench.report import publish, report_files

    require_replaceable(out, report_files(benchmark))
    return lambda sections: publish(benchmark, sections, out)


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
