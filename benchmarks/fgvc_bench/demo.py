"""The whole product in a few minutes: train, export, serve, classify, and test DCL's claim."""

import logging
import shlex
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import fgvc
from fgvc_bench.drawn import draw_birds
from fgvc_bench.harness.client import classify_all
from fgvc_bench.harness.serving import running_server
from fgvc_bench.harness.targets import Target, formats_for
from fgvc_bench.report.sections import publish
from fgvc_bench.suites import overhead
from fgvc_export.exporting import Formats, export
from fgvc_serve.processes.listening import bind
from fgvc_train.config.request import TrainingRequest
from fgvc_train.training import train

logger = logging.getLogger(__name__)

BACKBONE = "resnet18.tv_in1k"
_MOST_PHOTOS = 200


def run_demo(data: Path | None, port: int, weights: str) -> None:
    bind("127.0.0.1", port, 1)[0].close()  # A port in use must not show only after the training.
    folder = next(path for n in count(1) if not (path := Path("demo", str(n))).exists())
    request = TrainingRequest(
        "dcl",
        data or folder / "photos",
        folder / "run",
        BACKBONE,
        224,
        weights,
        changes={"epochs": 6},
    )
    if data is None:
        _step(1, f"Drawing six look-alike species in {request.data}")
        draw_birds(request.data, train=40, test=10)
        request = replace(request, size=128)
    else:
        _step(1, f"Using the photos in {data}")

    _step(2, "Training DCL")
    run = train(request)

    _step(3, "Exporting")
    formats = Formats(fp16=True)
    bundle = export(run, folder / "dcl", formats)

    _step(4, "Serving, and classifying over HTTP")
    photos = run.photos()
    unseen = photos.split("test") or photos.split("val")
    unseen = unseen[:: -(-len(unseen) // _MOST_PHOTOS)]
    paths = [photos.root / photo.path for photo in unseen]
    with running_server(bundle.folder, port=port) as server:
        answers = classify_all(server.url, paths)
    typical = sorted(range(len(paths)), key=lambda n: answers[n].familiarity or 0)[len(paths) // 2]
    curl = f"curl -F {shlex.quote(f'file=@{paths[typical]}')} {server.url}/classify"
    right = sum(answer.label == photo.label for answer, photo in zip(answers, unseen, strict=True))
    logger.info("$ %s\n%s", curl, answers[typical].model_dump_json())
    logger.info("It classified %d of %d unseen photos correctly.", right, len(unseen))
    logger.info(
        '%d were flagged "unknown". By design, that happens to about 1 in 20 known photos.',
        sum(bool(answer.unknown) for answer in answers),
    )

    _step(5, "Testing DCL's claim that it adds no cost at inference")
    with fgvc.load(bundle.folder) as classifier:
        target = Target(classifier.runtime.name, classifier.runtime.file.precision)
    with TemporaryDirectory() as scratch:
        needed = formats_for([target])
        bundles = overhead.make_bundles(Path(scratch), BACKBONE, run.config.size, needed)
        sections = [
            overhead.compare_structure(bundles),
            overhead.compare_time(bundles, [target], [1], 180),
        ]
    publish("overhead", sections, folder)
    structure, time = (section.verdict for section in sections)
    logger.info(
        "\nZero overhead: the graph comparison is %s, and the timing is %s.", structure, time
    )
    logger.info("To serve this model again: fgvc-serve %s", bundle.folder)


def _step(number: int, title: str) -> None:
    logger.info("\n[%d/5] %s", number, title)
