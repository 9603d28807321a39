"""`fgvc-bench` and `fgvc-demo`."""

import sys
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import cache
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from fgvc._support import command
from fgvc._support.machine import usable_cores
from fgvc.errors import FgvcError
from fgvc_train.methods import PAPER_BACKBONE, PAPER_SIZE

if TYPE_CHECKING:
    from fgvc_bench.report.sections import Section

Backbone = Annotated[str, Option(help="The name of a timm model.")]
Size = Annotated[int, Option(min=16, help="The input size in pixels.")]
AnyBackbone = Annotated[
    str | None,
    Option(
        help="The name of a timm model, to measure in one pass without a glance.  "
        "[default: as for fgvc-train]"
    ),
]
AnySize = Annotated[
    int | None,
    Option(
        min=16,
        help="The input size in pixels.  [default: as for fgvc-train, or 448 with --backbone]",
    ),
]
MethodName = Annotated[str, Option(help="The method to measure.")]
Runtimes = Annotated[
    list[str] | None,
    Option(help="A runtime to measure. Can be repeated.  [default: all that work here]"),
]
Batches = Annotated[
    list[int] | None,
    Option(min=1, help="A batch size to measure. Can be repeated.  [default: 1, 4]"),
]
Seconds = Annotated[float, Option(min=0.1, max=3600, help="The duration of each measurement.")]
Rounds = Annotated[int, Option(min=1, max=100, help="How often to repeat each measurement.")]
SentOn = Annotated[
    float,
    Option(
        min=0,
        max=100,
        help="The percentage of photos that a glance with random weights sends on to the full "
        "model. fgvc-eval shows it for a trained bundle.",
    ),
]
Reports = Annotated[Path, Option(help="The folder for the report.")]

REPORTS = Path("reports")
_BATCHES = [1, 4]
_SENT_ON = 60  # as on cub30


def overhead(
    backbone: AnyBackbone = None,
    size: AnySize = None,
    runtime: Runtimes = None,
    batch: Batches = None,
    seconds: Annotated[
        float,
        Option(
            min=0.1,
            max=3600,
            help="The time limit for each runtime and batch size. On a CPU, it counts CPU time.",
        ),
    ] = 240,
    out: Reports = REPORTS,
) -> None:
    """Test DCL's claim that it costs nothing at inference."""
    from fgvc_bench.harness.targets import formats_for, targets
    from fgvc_bench.models.untrained import model_or_default
    from fgvc_bench.suites import overhead as test

    publish, chosen = _publisher("overhead", out), targets(runtime)
    with TemporaryDirectory() as scratch:
        backbone, size, resize = model_or_default(backbone, size)
        bundles = test.make_bundles(Path(scratch), backbone, size, formats_for(chosen), resize)
        timed = test.compare_time(bundles, chosen, batch or _BATCHES, seconds)
        sections = [test.compare_structure(bundles), timed]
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
    sent_on: SentOn = _SENT_ON,
    out: Reports = REPORTS,
) -> None:
    """Compare each runtime's latency with PyTorch's."""
    from fgvc_bench.harness.targets import formats_for, targets
    from fgvc_bench.models import untrained
    from fgvc_bench.suites.latency import compare_with_compiled, measure_latency

    publish, chosen = _publisher("latency", out), targets(runtime)
    with TemporaryDirectory() as name:
        scratch, model = Path(name), untrained.model_or_default(backbone, size, method=method)
        run = untrained.untrained_run(scratch, method, model)
        bundle = untrained.export_beside(run, formats_for(chosen))
        sections = measure_latency(run, bundle, chosen, batch or _BATCHES, seconds)
        if on_gpu := list(dict.fromkeys(target.runtime for target in chosen if target.on_gpu)):
            if model.glances:
                plain = untrained.one_pass(model, on_gpu=True)
                run = untrained.untrained_run(scratch / "peer", method, plain)
            sections.append(compare_with_compiled(run, bundle, on_gpu, seconds / 10, sent_on))
    publish(sections)


def load(
    bundle: Annotated[
        Path | None, Option(help="The bundle to serve.  [default: DCL with random weights]")
    ] = None,
    data: Annotated[
        Path | None, Option(help="The photos to upload.  [default: generated JPEGs of 500 x 375]")
    ] = None,
    backbone: AnyBackbone = None,
    size: AnySize = None,
    runtime: Annotated[str, Option(help="The runtime to serve with, as for fgvc-serve.")] = "auto",
    workers: Annotated[
        list[int] | None,
        Option(
            min=1, help="A number of workers to try. Can be repeated.  [default: as for fgvc-serve]"
        ),
    ] = None,
    seconds: Seconds = 15,
    rounds: Rounds = 3,
    sent_on: SentOn = _SENT_ON,
    out: Reports = REPORTS,
) -> None:
    """Measure a local server's throughput and latency."""
    from fgvc.bundle import Bundle
    from fgvc_bench.harness.targets import formats_for, targets
    from fgvc_bench.harness.uploads import generated_uploads, uploads_from
    from fgvc_bench.models import untrained
    from fgvc_bench.suites.interfaces import measure_interfaces
    from fgvc_bench.suites.load import measure_load, measure_simulated_gpu

    publish = _publisher("load", out)
    bodies = uploads_from(data) if data else generated_uploads()
    with TemporaryDirectory() as scratch:
        if bundle:
            served = Bundle.open(bundle)
        else:
            formats = formats_for(targets(None if runtime == "auto" else [runtime]))
            model = untrained.model_or_default(backbone, size)
            served = untrained.untrained_bundle(Path(scratch), "dcl", model, formats)
            served = untrained.sending_on(served, sent_on, bodies)
        sections = measure_load(served, runtime, bodies, workers or [None], seconds, rounds)
        sections += measure_interfaces(served, runtime, bodies, seconds)
        if not bundle:
            sections = [untrained.with_assumption(s, served, sent_on) for s in sections]
        counts = workers or sorted({1, ceil(usable_cores() / 2), usable_cores()})
        sections.append(measure_simulated_gpu(served, bodies, counts, seconds / 2))
    publish(sections)


def stress(
    bundle: Annotated[
        Path | None, Option(help="The bundle to serve.  [default: DCL with random weights]")
    ] = None,
    backbone: AnyBackbone = None,
    size: AnySize = None,
    seconds: Annotated[float, Option(min=4, max=600, help="The duration of each overload.")] = 12,
    rounds: Rounds = 3,
    requests: Annotated[
        int, Option(min=0, help="The number of requests in the memory-leak test. 0 skips it.")
    ] = 200_000,
    files: Annotated[
        int, Option(min=0, help="The number of files in the fgvc-classify test. 0 skips it.")
    ] = 100_000,
    sent_on: SentOn = _SENT_ON,
    out: Reports = REPORTS,
) -> None:
    """Overload a local server, and track its memory."""
    from fgvc.bundle import Bundle
    from fgvc_bench.harness.client import client_processes, process_pool
    from fgvc_bench.harness.uploads import generated_uploads
    from fgvc_bench.models import untrained
    from fgvc_bench.models.stub import stub_bundle
    from fgvc_bench.suites import stress as measure
    from fgvc_export.exporting import Formats

    publish = _publisher("stress", out)
    model, bodies = untrained.model_or_default(backbone, size, on_gpu=False), generated_uploads()
    with TemporaryDirectory() as name, process_pool(client_processes()) as pool:
        scratch = Path(name)
        if bundle:
            served = Bundle.open(bundle)
        else:
            served = untrained.untrained_bundle(scratch, "dcl", model, Formats())
            served = untrained.sending_on(served, sent_on, bodies)
        overload = measure.measure_overload(pool, served, bodies, seconds, rounds)
        sections = [overload if bundle else untrained.with_assumption(overload, served, sent_on)]
        framing = served.manifest.preprocessing
        tiny = stub_bundle(scratch / "tiny", 64, framing.resize)
        free = stub_bundle(scratch / "free", framing.size, framing.resize)
        sections.append(measure.measure_large_uploads(free))
        sections += [measure.measure_endurance(pool, tiny, requests, scratch)] if requests else []
        sections += [measure.measure_folders(tiny, files, scratch)] if files else []
    publish(sections)


class Case(StrEnum):
    default = "default"
    trained = "trained"
    fp32 = "fp32"
    free = "free"


def peers(
    run: Annotated[Path | None, Option(help="Your training run, for --case trained.")] = None,
    bundle: Annotated[Path | None, Option(help="The bundle that was exported from --run.")] = None,
    peer_run: Annotated[
        Path | None,
        Option(help="If --run zooms: a run with --resize crop on the same photos, for the peer."),
    ] = None,
    peer_bundle: Annotated[
        Path | None, Option(help="The bundle that was exported from --peer-run.")
    ] = None,
    case: Annotated[
        list[Case] | None,
        Option(
            help="The model to serve. default is the default model with random weights, trained is "
            "your --run, fp32 is one pass with every server in FP32, and free is no model at "
            "all. Can be repeated.  [default: fp32, free, and either trained or default]"
        ),
    ] = None,
    precision: Annotated[
        Literal["float", "int8"] | None,
        Option(help="Compare the default or trained model only in this.  [default: both]"),
    ] = None,
    backbone: AnyBackbone = None,
    size: AnySize = None,
    seconds: Seconds = 3,
    rounds: Rounds = 3,
    sent_on: SentOn = _SENT_ON,
    out: Reports = REPORTS,
) -> None:
    """Compare fgvc's throughput with LitServe's on the CPU."""
    cases = case or [Case.trained if run or bundle else Case.default, Case.fp32, Case.free]
    if Case.trained in cases and not (run and bundle):
        raise FgvcError("--case trained needs both --run DIR and --bundle DIR.")
    if bool(peer_run) != bool(peer_bundle) or (peer_run and Case.trained not in cases):
        raise FgvcError("--peer-run and --peer-bundle go together, with --run and --bundle.")
    from fgvc_bench.harness.client import client_processes, process_pool
    from fgvc_bench.harness.contest import Exported, trained_contest, untrained_contest
    from fgvc_bench.models import untrained
    from fgvc_bench.suites.peers import Comparison
    from fgvc_export.exporting import Formats

    publish = _publisher("peers", out)
    model = untrained.model_or_default(backbone, size, on_gpu=False)
    with TemporaryDirectory() as name, process_pool(client_processes()) as pool:
        comparison = Comparison(pool, seconds, rounds)
        scratch, sections = Path(name), list["Section"]()
        if Case.trained in cases and run and bundle:
            theirs = Exported.open(peer_run, peer_bundle) if peer_run and peer_bundle else None
            contest = trained_contest(Exported.open(run, bundle), theirs, precision)
            sections += comparison.on_cpu(contest, scratch)
        # Random weights have no accuracy to lose.
        formats = Formats(int8=Case.default in cases and precision != "float", max_drop=100)
        made = cache(lambda m: Exported.untrained(scratch / f"{m.resize}-{m.size}", m, formats))
        plain = untrained.one_pass(model, on_gpu=False)
        if Case.default in cases:
            contest = untrained_contest(made(model), made(plain), precision, sent_on)
            found = comparison.on_cpu(contest, scratch)
            sections += [untrained.with_assumption(s, contest.ours.bundle, sent_on) for s in found]
        if Case.fp32 in cases:
            sections.append(comparison.in_fp32(*made(plain._replace(size=size or plain.size))))
        if Case.free in cases:
            sections += comparison.without_model(size or PAPER_SIZE, scratch)
    publish(sections)


def framing(
    bundle: Annotated[Path, Option(help="The bundle to measure.")],
    data: Annotated[Path, Option(help="Labelled photos that it was not trained on.")],
    background: Annotated[
        list[Path], Option(help="A large photo without any subject in it. Can be repeated.")
    ],
    variant: command.Variant = "auto",
    out: Reports = REPORTS,
) -> None:
    """Measure accuracy on far, wide and tall versions of your photos.

    If --data has a test split, only that is used.
    """
    import fgvc
    from fgvc_bench.suites.framing import measure_framing
    from fgvc_train.data import find_photos, only_classes
    from fgvc_train.data.screening import screen

    publish, found = _publisher("framing", out), find_photos(data)
    with fgvc.load(bundle, variant=variant) as classifier:
        photos = found.holding(found.split("test") or found.photos)
        photos = screen(only_classes(photos, classifier.labels))
        if not photos.photos:
            raise FgvcError(f"{data} has no readable photos of the classes in {bundle}.")
        publish([measure_framing(classifier, photos, background)])


def methods(
    data: Annotated[Path, Option(help="Labelled photos with a test split.")],
    method: Annotated[
        list[str] | None,
        Option(help="A method to compare with the baseline. Can be repeated.  [default: all]"),
    ] = None,
    backbone: Backbone = "resnet18.tv_in1k",
    size: Size = 224,
    epochs: Annotated[int, Option(min=1, help="The number of epochs for each method.")] = 12,
    weights: Annotated[
        str, Option(help="The initial weights: pretrained, none, or a file.")
    ] = "pretrained",
    resize: Annotated[
        Literal["crop", "zoom", "squash", "pad"],
        Option(help="How to make a photo square, as for fgvc-train."),
    ] = "crop",
    out: Annotated[Path, Option(help="The folder for the report, runs and bundles.")] = REPORTS,
) -> None:
    """Train, export and score each method on your photos.

    If it is interrupted, run it again to continue.
    """
    from fgvc_bench.suites.methods import Setup, compare_methods

    publish = _publisher("methods", out)
    setup = Setup(data, backbone, size, epochs, weights, resize)
    publish(compare_methods(method, setup, out / "methods"))


def training(
    backbone: Backbone = PAPER_BACKBONE,
    size: Size = PAPER_SIZE,
    photos: Annotated[
        int, Option(min=32, help="The number of photos in an epoch. A GPU gets at least 2,048.")
    ] = 128,
    files: Annotated[
        int, Option(min=0, help="The number of files in the folder-scanning test. 0 skips it.")
    ] = 200_000,
    rounds: Rounds = 3,
    out: Reports = REPORTS,
) -> None:
    """Compare training speed with a plain timm loop.

    It also times the scanning of large folders.
    """
    from fgvc_bench.suites.scanning import measure_scanning
    from fgvc_bench.suites.training import compare_training

    publish = _publisher("training", out)
    with TemporaryDirectory() as scratch:
        sections = [compare_training(Path(scratch), backbone, size, photos, rounds)]
        sections += [measure_scanning(Path(scratch), files)] if files else []
    publish(sections)


def gpu(
    backbone: AnyBackbone = None,
    size: AnySize = None,
    minutes: Annotated[
        float, Option(min=1, help="The time limit. Steps that do not fit in it are skipped.")
    ] = 8,
    sent_on: SentOn = _SENT_ON,
    out: Reports = REPORTS,
) -> None:
    """Check that fgvc works on this GPU, and how fast.

    It trains, exports and serves models, and needs neither data nor a network connection.
    """
    from fgvc_bench.models.untrained import model_or_default
    from fgvc_bench.suites.gpu import check_gpu

    publish, model = _publisher("gpu", out), model_or_default(backbone, size, on_gpu=True)
    with TemporaryDirectory() as scratch:
        # Half a minute is kept for starting up and for the report.
        result = check_gpu(Path(scratch), model, sent_on, 60 * minutes - 30)
    publish(result.sections)
    if not result.passed:
        sys.exit(1)


def report(
    out: Annotated[Path, Option(help="The folder that holds the reports.")] = REPORTS,
) -> None:
    """Gather the reports into one HTML page with charts."""
    from fgvc_bench.report.page import write_page

    print(f"Written to {write_page(out)}")


def demo(
    data: Annotated[
        Path | None,
        Option(help="Your own labelled photos.  [default: generated drawings of birds]"),
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="The server's port.")] = 8000,
    weights: Annotated[
        str, Option(help="The initial weights: pretrained, none, or a file.")
    ] = "pretrained",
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
    from fgvc_bench.report.files import require_replaceable
    from fgvc_bench.report.sections import publish, report_files

    require_replaceable(out, report_files(benchmark))
    return lambda sections: publish(benchmark, sections, out)


def main() -> None:
    summary = """Benchmark fgvc. Each command writes a report as Markdown and JSON.

    \b
    Examples:
      fgvc-bench overhead
      fgvc-bench load --bundle models/dcl --data photos/
    """
    commands = overhead, latency, load, stress, peers, framing, methods, training, gpu, report
    app = command.application(*commands, summary=summary)
    command.run(app, extras="bench,cpu")


def demo_main() -> None:
    command.run(command.application(demo), extras="bench,cpu")
