"""Does DCL cost nothing at inference? Its file and its time, against the baseline's."""

import logging
import random
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fgvc
from fgvc.bundle import Bundle
from fgvc.manifest import MAIN_GRAPH
from fgvc.probes import probe_images
from fgvc_bench.heavier import HeavierRun
from fgvc_bench.report import Section
from fgvc_bench.structure import structure_of
from fgvc_bench.subjects import Target, brief_run, export_beside
from fgvc_bench.timing import Ratio, interleave
from fgvc_export.exporting import Formats

logger = logging.getLogger(__name__)

MARGIN = 0.02
LOADS = 8
ROLES = ("dcl", "baseline", "heavier")


class Rivals(NamedTuple):
    dcl: Bundle
    baseline: Bundle
    heavier: Bundle


class Ratios(NamedTuple):
    """Each one's time over the baseline's. `itself` is the baseline, loaded a second time."""

    dcl: Ratio
    itself: Ratio
    heavier: Ratio


def make_rival(folder: Path, role: str, backbone: str, size: int, formats: Formats) -> Bundle:
    logger.info("Preparing %s (%s, %d px)", role, backbone, size)
    run = brief_run(folder / role, "dcl" if role == "dcl" else "baseline", backbone, size)
    if role == "heavier":
        run = HeavierRun(run.folder, run.config)
    return export_beside(run, formats)


def make_rivals(folder: Path, backbone: str, size: int, formats: Formats) -> Rivals:
    return Rivals(*(make_rival(folder, role, backbone, size, formats) for role in ROLES))


def judge(ratios: Ratios) -> str:
    """Only a test that passes a model against itself, and fails a heavier one, says anything."""

    def passes(ratio: Ratio) -> bool:
        return ratio.low >= 1 - MARGIN and ratio.high <= 1 + MARGIN

    if not passes(ratios.itself) or passes(ratios.heavier):
        return "inconclusive"
    if passes(ratios.dcl):
        return "verified"
    return "refuted" if ratios.dcl.low > 1 + MARGIN else "inconclusive"


def overall(verdicts: Iterable[str | None]) -> str:
    found = set(verdicts)
    return next((worse for worse in ("refuted", "inconclusive") if worse in found), "verified")


def compare_structure(rivals: Rivals) -> Section:
    rows = []
    for file in rivals.dcl.variants(MAIN_GRAPH, "cpu"):
        structures = {role: structure_of(b.folder / file) for role, b in rivals._asdict().items()}
        for role, structure in structures.items():
            rows.append(
                {
                    "File": file,
                    "Model": role,
                    "Operators": len(structure.operators),
                    "Weights": structure.weights,
                    "MACs": structure.macs,
                    "Same as baseline": structure == structures["baseline"],
                }
            )
    same = all(row["Same as baseline"] for row in rows if row["Model"] == "dcl")
    blind = any(row["Same as baseline"] for row in rows if row["Model"] == "heavier")
    manifest = rivals.dcl.manifest
    return Section(
        title=f"Zero overhead, structure: {manifest.backbone} at {manifest.preprocessing.size} px",
        notes=[
            "The same means the same operators in order, with equal attributes, types and shapes."
        ],
        rows=rows,
        verdict="refuted" if not same else "inconclusive" if blind else "verified",
    )


def compare_time(
    rivals: Rivals,
    targets: Sequence[Target],
    batches: Sequence[int],
    seconds: float,
    loads: int = LOADS,
) -> Section:
    """`seconds` of calls for each target and batch size."""
    rows = []
    for target in targets:
        logger.info("Timing DCL against the baseline on %s", target)
        for batch, ratios in _ratios(rivals, target, batches, seconds, loads).items():
            rows.append(
                {
                    "Runtime": str(target),
                    "Batch": batch,
                    "DCL / baseline": ratios.dcl,
                    "Control: itself": ratios.itself,
                    "Control: heavier": ratios.heavier,
                    "Verdict": judge(ratios),
                }
            )
    return Section(
        title="Zero overhead, time",
        notes=[
            f"Calls are interleaved in random order. Each of {loads} fresh loads of the models "
            "gives one median ratio, and the 95 % interval is over those. Verified means that the "
            f"interval lies within ±{MARGIN:.0%} for DCL and for the baseline against itself, but "
            "not for the heavier model. If inconclusive, try an idle machine or more --seconds."
        ],
        rows=rows,
        verdict=overall(str(row["Verdict"]) for row in rows),
    )


def _ratios(
    rivals: Rivals, target: Target, batches: Sequence[int], seconds: float, loads: int
) -> dict[int, Ratios]:
    size = rivals.dcl.manifest.preprocessing.size
    images = probe_images(max(batches), size, size)
    bundles = [*rivals._asdict().items(), ("itself", rivals.baseline)]
    estimates = {batch: {role: list[float]() for role in Ratios._fields} for batch in batches}
    # Where its weights land in memory shifts a model's time for as long as it stays loaded. More
    # calls would never average that out, so the load is the unit that is repeated.
    for _ in range(loads):
        random.shuffle(bundles)
        with ExitStack() as stack:
            runtimes = {
                role: stack.enter_context(
                    fgvc.load(bundle.folder, max_batch=max(batches), **target._asdict())
                ).runtime
                for role, bundle in bundles
            }
            for batch in batches:
                calls = {role: partial(rt.run, images[:batch]) for role, rt in runtimes.items()}
                times = interleave(calls, seconds / loads)
                for role, values in estimates[batch].items():
                    values.append(float(np.median(np.log(times[role] / times["baseline"]))))
    return {batch: Ratios(*map(Ratio.of, roles.values())) for batch, roles in estimates.items()}
