"""Every method trained with the same backbone and epochs, scored through the server."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import fgvc
from fgvc._support.files import write_record
from fgvc.bundle import Bundle
from fgvc.bundle.probes import probe_images
from fgvc.errors import FgvcError
from fgvc.images.framing import Resize
from fgvc_bench.harness.scoring import PARTNER_DRAWS, Scores, float_variant, score
from fgvc_bench.harness.structure import structure_of
from fgvc_bench.harness.timing import interleave
from fgvc_bench.report.sections import Chart, Section
from fgvc_export.checks.statistics import paired_difference
from fgvc_export.exporting import Formats, export, weights_hash
from fgvc_train.config.request import TrainingRequest
from fgvc_train.data import find_photos
from fgvc_train.errors import DataError
from fgvc_train.methods import METHODS, method_name
from fgvc_train.training import train

logger = logging.getLogger(__name__)

BASELINE = "baseline"
_TIMING_SECONDS = 20
_SCORES_FILE = "scores.json"

Times = Mapping[tuple[str, str], NDArray[np.float64]]  # by method and variant


class Setup(NamedTuple):
    data: Path
    backbone: str
    size: int
    epochs: int
    weights: str
    resize: Resize = "crop"


def compare_methods(names: Sequence[str] | None, setup: Setup, folder: Path) -> list[Section]:
    """Whatever an earlier call finished in `folder` is kept."""
    methods = list(dict.fromkeys([BASELINE, *map(method_name, names or METHODS)]))
    stored = {method: _stored_scores(folder / method / _SCORES_FILE) for method in methods}
    if not find_photos(setup.data).split("test"):
        raise DataError(f"{setup.data} has no test photos. Put class folders in train/ and test/.")
    bundles, scores = {}, {}
    for method in methods:
        logger.info("\n== %s ==", method)
        bundles[method], scores[method] = _finish(method, setup, folder / method, stored[method])

    times = _time(bundles, setup.size)
    sections = [_overview(setup, bundles, scores, times), _variants(scores, times)]
    branches = [
        {"Method": method, "Branch": name.removesuffix("_top1"), "Top-1 %": top1}
        for method, result in scores.items()
        for name, top1 in result.own.items()
        if name != "top1"
    ]
    regions = [{"Method": m} | row for m, result in scores.items() for row in result.regions]
    pairs = [
        {"Method": method, "Protocol": protocol, "Top-1 %": top1}
        for method, result in scores.items()
        for protocol, top1 in result.pairs.items()
    ]
    hit = (
        "A region hits when more than half of it lies in the data set's box of the subject. IoU is "
        "against the part's own box where there is one, else the subject's. The central box has "
        "the region's size, in the middle of the photo."
    )
    draws = (
        f"Random partners are the mean of {PARTNER_DRAWS} draws that use no labels or list order."
    )
    sections += [
        Section(title="Branches of the training model", rows=branches),
        Section(title="Regions", notes=[hit], rows=regions),
        Section(title="Paired graph", notes=[draws], rows=pairs),
    ]
    return [section for section in sections if section.rows]


def _stored_scores(file: Path) -> Scores | None:
    if not os.path.lexists(file):
        return None
    try:
        return Scores.model_validate_json(file.read_bytes())
    except (OSError, ValueError) as error:
        raise FgvcError(
            f"{file} does not hold this command's scores, so it is not replaced. Move it away, or "
            "choose another --out."
        ) from error


def _finish(
    method: str, setup: Setup, folder: Path, scores: Scores | None
) -> tuple[Bundle, Scores]:
    data, backbone, size, epochs, weights, resize = setup
    changes = {"epochs": epochs, "resize": resize}
    request = TrainingRequest(
        method, data, folder / "run", backbone, size, weights, changes=changes, resume=True
    )
    run, out = train(request), folder / "bundle"
    if scores and out.is_dir():
        bundle = Bundle.open(out)
        if scores.weights_sha256 == bundle.manifest.weights_sha256 == weights_hash(run):
            return bundle, scores
    # No accuracy budget: the table is to show what INT8 costs, however much that is.
    bundle = export(run, out, Formats(fp16=float_variant() == "fp16", int8=True, max_drop=100))
    write_record(folder / _SCORES_FILE, scores := score(run, bundle))
    return bundle, scores


def _time(bundles: Mapping[str, Bundle], size: int) -> Times:
    image, calls = probe_images(1, size, size), {}
    with ExitStack() as stack:
        for (method, bundle), variant in product(bundles.items(), ("fp32", "int8")):
            loaded = stack.enter_context(fgvc.load(bundle.folder, runtime="cpu", variant=variant))
            calls[method, variant] = partial(loaded.runtime.run, image)
        return interleave(calls, _TIMING_SECONDS * len(bundles) / len(METHODS))


def _variants(scores: Mapping[str, Scores], times: Times) -> Section:
    rows = []
    for (method, variant), seconds in times.items():
        exact, result = np.array(scores[method].correct), scores[method]
        correct = exact if variant == "fp32" else np.array(result.int8_correct)
        rows.append(
            {
                "Method": method,
                "Variant": result.variant if variant == "fp32" else variant,
                "Top-1 %": 100 * float(correct.mean()),
                "Against float (95 %)": None
                if variant == "fp32"
                else paired_difference(correct, exact),
                "Images/s": 1 / float(np.median(seconds)),
            }
        )
    return Section(
        title="Accuracy against speed",
        notes=["Speed is for one image at a time on the CPU, in FP32 or INT8."],
        rows=rows,
        chart=Chart(kind="lines", x="Images/s", y="Top-1 %", label="Method", note="Variant"),
    )


def _overview(
    setup: Setup, bundles: Mapping[str, Bundle], scores: Mapping[str, Scores], times: Times
) -> Section:
    baseline, rows = np.array(scores[BASELINE].correct), []
    for method, bundle in bundles.items():
        correct, file = np.array(scores[method].correct), bundle.folder / "model.onnx"
        rows.append(
            {
                "Method": method,
                "Top-1 % over HTTP": 100 * float(correct.mean()),
                "Training model": scores[method].own["top1"],
                "Against baseline (95 %)": None
                if method == BASELINE
                else paired_difference(correct, baseline),
                "GMAC": structure_of(file).macs / 1e9,
                "FP32 MB": file.stat().st_size / 1e6,
                "p50 ms": 1000 * float(np.median(times[method, "fp32"])),
                "Latency / baseline": float(
                    np.median(times[method, "fp32"] / times[BASELINE, "fp32"])
                ),
            }
        )
    variants = " and ".join(sorted({result.variant for result in scores.values()}))
    glance = (setup.resize == "zoom") * "The glance answers no photo, and its cost is left out. "
    return Section(
        title=f"Methods: {setup.backbone} at {setup.size} px, {setup.epochs} epochs",
        notes=[
            f"One run each with --resize {setup.resize}, scored on {len(baseline)} test photos, in "
            f"{variants}. Times are of FP32 on the CPU. {glance}"
            "The interval covers the choice of test photos, not that of the training seed."
        ],
        rows=rows,
    )
