"""Does DCL cost nothing at inference? Its file and its time, against the baseline's."""

import logging
import random
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fgvc.bundle import Bundle
from fgvc.bundle.manifest import MAIN_GRAPH, SMALL_GRAPH
from fgvc.bundle.probes import probe_images
from fgvc.images.framing import Resize
from fgvc.runtimes.base import RuntimeOptions
from fgvc.runtimes.selection import open_runtime
from fgvc_bench.harness.structure import structure_of
from fgvc_bench.harness.targets import Target
from fgvc_bench.harness.timing import Ratio, interleave
from fgvc_bench.models.heavier import HeavierRun
from fgvc_bench.models.untrained import Model, export_beside, untrained_run
from fgvc_bench.report.sections import Section, network_of
from fgvc_export.exporting import Formats

logger = logging.getLogger(__name__)

MARGIN = 0.02
_FEWEST_LOADS = 5
# A small model's loads differ by 2 to 3 %, so its time is better spent on more of those.
_SECONDS_PER_LOAD, _ROUNDS_PER_LOAD = 2, 25
# An interval this narrow lies within the margin or outside it, unless its ratio is near the edge.
_NARROW = 0.015
ROLES = ("dcl", "baseline", "heavier")


class Bundles(NamedTuple):
    dcl: Bundle
    baseline: Bundle
    heavier: Bundle


class Ratios(NamedTuple):
    """Each one's time over the baseline's. `itself` is the baseline, loaded a second time."""

    dcl: Ratio
    itself: Ratio
    heavier: Ratio


def make_bundle(folder: Path, role: str, model: Model, formats: Formats) -> Bundle:
    logger.info("Preparing %s (%s, %d px)", role, model.backbone, model.size)
    if role == "heavier":  # Only its full model is compared.
        run = untrained_run(folder / role, "baseline", model._replace(resize="crop"))
        return export_beside(HeavierRun(run.folder, run.config), formats)
    return export_beside(untrained_run(folder / role, role, model), formats)


def make_bundles(
    folder: Path, backbone: str, size: int, formats: Formats, resize: Resize = "crop"
) -> Bundles:
    model = Model(backbone, size, resize)
    return Bundles(*(make_bundle(folder, role, model, formats) for role in ROLES))


def time_verdict(ratios: Ratios) -> str:
    """Inconclusive unless the baseline matches itself and the heavier control is slower."""

    def passes(ratio: Ratio) -> bool:
        return ratio.low >= 1 - MARGIN and ratio.high <= 1 + MARGIN

    if not passes(ratios.itself) or ratios.heavier.low <= 1 + MARGIN:
        return "inconclusive"
    if passes(ratios.dcl):
        return "verified"
    return "refuted" if ratios.dcl.low > 1 + MARGIN else "inconclusive"


def overall(verdicts: Iterable[str | None]) -> str:
    found = set(verdicts)
    return next((worse for worse in ("refuted", "inconclusive") if worse in found), "verified")


def compare_structure(bundles: Bundles) -> Section:
    graphs = [graph for graph in (MAIN_GRAPH, SMALL_GRAPH) if graph in bundles.dcl.manifest.graphs]
    rows = []
    for file in (file for graph in graphs for file in bundles.dcl.variants(graph, "cpu").values()):
        structures = {
            role: structure_of(bundle.folder / file)
            for role, bundle in bundles._asdict().items()
            if file in bundle.manifest.files
        }
        for role, structure in structures.items():
            rows.append(
                {
                    "File": file,
                    "Model": role,
                    "Operators": len(structure.operators),
                    "Weights": structure.weights,
                    "MACs": structure.macs,
                    "Same as baseline": structure == structures.get("baseline"),
                }
            )
    same = all(row["Same as baseline"] for row in rows if row["Model"] == "dcl")
    blind = any(row["Same as baseline"] for row in rows if row["Model"] == "heavier")
    manifest = bundles.dcl.manifest
    return Section(
        title=f"Zero overhead, structure: {network_of(manifest)}",
        notes=[
            "Two files count as the same if they have the same operators in the same order, with "
            "equal attributes, types and shapes."
        ],
        rows=rows,
        verdict="refuted" if not same else "inconclusive" if blind else "verified",
    )


def compare_time(
    bundles: Bundles, targets: Sequence[Target], batches: Sequence[int], seconds: float
) -> Section:
    """Up to about `seconds` for each target and batch size. It stops once an interval is narrow."""
    rows = []
    for target in targets:
        if not all(map(target.is_in, bundles)):
            continue
        logger.info("Timing DCL against the baseline on %s", target)
        for batch in batches:
            ratios, loads = _ratios(bundles, target, batch, seconds)
            rows.append(
                {
                    "Runtime": str(target),
                    "Batch": batch,
                    "Loads": loads,
                    "DCL / baseline": ratios.dcl,
                    "Control: itself": ratios.itself,
                    "Control: heavier": ratios.heavier,
                    "Verdict": time_verdict(ratios),
                }
            )
    manifest = bundles.dcl.manifest
    return Section(
        title=f"Zero overhead, time: {manifest.backbone} at {manifest.preprocessing.size} px",
        notes=[
            "The models take turns in random order, and each call is compared with the baseline's "
            "in the same round. On a CPU they run on one thread and are timed by CPU time, which "
            "other programs barely change. Each fresh load of the models gives one median ratio, "
            "and the 95 % interval is over those. Verified means that the interval lies within "
            f"±{MARGIN:.0%} for DCL and for the baseline against itself, and wholly above that for "
            "the heavier model. If inconclusive, allow more --seconds.",
            *["Only the full model is timed, without the glance."] * manifest.glances,
        ],
        rows=rows,
        verdict=overall(str(row["Verdict"]) for row in rows),
    )


def _ratios(bundles: Bundles, target: Target, batch: int, seconds: float) -> tuple[Ratios, int]:
    size = bundles.dcl.manifest.preprocessing.size
    roles = [*bundles._asdict().items(), ("itself", bundles.baseline)]
    clock = time.perf_counter if target.on_gpu else time.process_time
    # By the same clock, so that a busy machine takes longer rather than measures less.
    images, deadline = probe_images(batch, size, size), clock() + seconds
    options = RuntimeOptions(max_batch=batch, threads=1)
    estimates = {role: list[float]() for role in Ratios._fields}
    # Where its weights land in memory shifts a model's time for as long as it stays loaded. More
    # calls would never average that out, so the load is the unit that is repeated.
    while True:
        random.shuffle(roles)
        with ExitStack() as stack:
            calls = {}
            for role, bundle in roles:
                loaded = open_runtime(bundle, MAIN_GRAPH, *target, options)
                calls[role] = partial(stack.enter_context(closing(loaded)).run, images)
            span = min(_SECONDS_PER_LOAD, seconds / _FEWEST_LOADS)
            times = interleave(calls, span, clock=clock, most_rounds=_ROUNDS_PER_LOAD)
        for role, values in estimates.items():
            values.append(float(np.median(np.log(times[role] / times["baseline"]))))
        if (loads := len(estimates["dcl"])) >= _FEWEST_LOADS:
            ratios = Ratios(*map(Ratio.of, estimates.values()))
            # By width alone: stopping at a welcome verdict would make that verdict likelier.
            if all(r.high / r.low < 1 + _NARROW for r in ratios[:2]) or clock() > deadline:
                return ratios, loads
