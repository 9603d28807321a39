"""What an export writes, fits and measures. To an earlier bundle it only adds."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fgvc.bundle.calibration import class_means_file
from fgvc.bundle.manifest import (
    MAIN_GRAPH,
    PAIR_GRAPH,
    SMALL_GRAPH,
    Manifest,
    Variant,
    is_quantised,
)
from fgvc.runtimes import RUNTIMES, Int8Form
from fgvc.runtimes.base import RuntimeOptions
from fgvc.runtimes.selection import unavailable
from fgvc_export.checks.calibration import obstacle, was_calibrated_on
from fgvc_export.heldout import HeldOut, held_out_photos
from fgvc_train.errors import DataError
from fgvc_train.methods.base import Method
from fgvc_train.run import Run

logger = logging.getLogger(__name__)

DEFAULT_MAX_DROP = 1.0
_FP16, _INT8, _SYMMETRIC = "fp16.onnx", "int8.onnx", "int8-symmetric.onnx"


@dataclass(frozen=True)
class Formats:
    """What to write besides the FP32 graph."""

    fp16: bool = False
    torch: bool = False  # FP16, checked on the torch runtime even without a GPU
    tensorrt: bool = False
    int8: bool = False
    cascade: bool = False
    # The points of top-1 accuracy that those two may cost together.
    max_drop: float | None = None

    @property
    def runtimes(self) -> list[str]:
        """Those that have a flag of their own name, and were asked for by it."""
        return [name for name in RUNTIMES if getattr(self, name, False)]


class Plan(NamedTuple):
    formats: Formats
    held_out: HeldOut
    variants: dict[str, list[Variant]]  # by graph: all that the bundle will list
    written: set[str]  # those of their files that are written now
    calibrates: bool  # everything anew
    checks_budget: bool  # INT8 and the cascade
    max_drop: float


def plan_export(
    run: Run, model: Method, earlier: Manifest, sound: set[str], asked: Formats, data: Path | None
) -> Plan:
    """`earlier` has no graphs if the bundle is new. `sound` names those of its files that open."""
    variants = _variants(earlier, asked, has_pair=model.deploy_pair() is not None)
    listed = [variant for of_graph in variants.values() for variant in of_graph]
    # A file that was deleted stays so, unless it is asked for or other files are checked by it.
    wanted = {"fp32": True, "fp16": asked.fp16 or asked.torch, "int8": asked.int8, "bf16": False}
    written = {v.file for v in listed if wanted[v.name] or v.file not in earlier.files} - sound
    int8 = {variant.file for variant in listed if variant.name == "int8"}
    has_budget = bool(int8) or SMALL_GRAPH in variants
    checks_budget = has_budget and bool(
        int8 & written
        or variants.keys() - earlier.graphs.keys()
        or asked.max_drop not in (None, earlier.max_drop)
    )
    lost_means = (set(map(class_means_file, variants)) & earlier.files.keys()) - sound
    needs_photos = checks_budget or bool(lost_means) or not earlier.graphs
    held_out = held_out_photos(run.config, run.photos(), data, needs_photos)

    calibrates = not earlier.calibrations or bool(lost_means)
    if earlier.calibrations and (data or needs_photos) and not was_calibrated_on(earlier, held_out):
        if not data:
            raise DataError(
                "This export needs the photos that the bundle was calibrated "
                "on, which are not the run's own. Name their folder again with --data DIR."
            )
        if cause := obstacle(held_out):
            raise DataError(f"The bundle would lose its calibration, as {cause}. Leave out --data.")
        logger.warning("These photos or their labels are new, so the bundle is calibrated anew.")
        calibrates = True
    if calibrates and not obstacle(held_out):
        # INT8's ranges come from the same photos, and are part of the version.
        checks_budget, written = has_budget, written | int8
    if checks_budget:
        _require_unseen(held_out)
        written |= int8 - sound
    budgets = asked.max_drop, earlier.max_drop, DEFAULT_MAX_DROP
    max_drop = next(points for points in budgets if points is not None)
    return Plan(asked, held_out, variants, written, calibrates, checks_budget, max_drop)


def _variants(earlier: Manifest, asked: Formats, has_pair: bool) -> dict[str, list[Variant]]:
    """Each graph gets what is asked for, and what the main graph already has."""
    has = {name.removeprefix(f"{MAIN_GRAPH}.") for name in earlier.files}
    int8 = asked.int8 or _INT8 in has
    graphs = {
        MAIN_GRAPH: True,
        PAIR_GRAPH: has_pair,
        SMALL_GRAPH: asked.cascade or earlier.glances or SMALL_GRAPH in earlier.graphs,
    }
    before = earlier.graphs[MAIN_GRAPH].variants if earlier.graphs else ()
    # Both stages are measured together, so a new one's INT8 is for the main graph's runtimes.
    runtimes = next((v.runtimes for v in before if v.file == f"{MAIN_GRAPH}.{_INT8}"), None)
    if int8 and runtimes is None:
        runtimes = tuple(r for r in _taking("asymmetric") if not unavailable(r, RuntimeOptions()))

    def of(graph: str) -> list[Variant]:
        new = [Variant(name="fp32", file=f"{graph}.onnx")]
        if asked.fp16 or asked.torch or _FP16 in has:
            new.append(Variant(name="fp16", file=f"{graph}.{_FP16}"))
        if runtimes and is_quantised(graph):
            new.append(Variant(name="int8", file=f"{graph}.{_INT8}", runtimes=runtimes))
            if asked.tensorrt or _SYMMETRIC in has:
                file = f"{graph}.{_SYMMETRIC}"
                new.append(Variant(name="int8", file=file, runtimes=_taking("symmetric")))
        kept = earlier.graphs[graph].variants if graph in earlier.graphs else ()
        return [*kept, *(variant for variant in new if variant.file not in earlier.files)]

    return {graph: of(graph) for graph, is_included in graphs.items() if is_included}


def _taking(form: Int8Form) -> tuple[str, ...]:
    """The most widely installed first, since the first one's INT8 gives the calibration."""
    return tuple(name for name in reversed(RUNTIMES) if RUNTIMES[name].int8_form == form)


def _require_unseen(held_out: HeldOut) -> None:
    if held_out.labels is None:
        cause = "this run has no photos"
    elif not held_out.surely_unseen:
        cause = "the model was probably trained on this data set's training split"
    else:
        return
    raise DataError(
        f"--int8 and --cascade are held to an accuracy budget, but {cause}. Name a folder of "
        "labelled photos that it was not trained on with --data DIR."
    )
