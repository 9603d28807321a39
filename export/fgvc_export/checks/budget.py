"""What INT8 and the cascade cost in accuracy, held to one budget.

With 100 held-out photos, one changed answer is a whole point. So where photos are few, each is
also measured in some random crops.
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import tee
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fgvc.answers import StageResult
from fgvc.bundle import Bundle
from fgvc.bundle.manifest import CASCADE, MAIN_GRAPH, Manifest, Precision, Verification
from fgvc.cascade import lead
from fgvc.errors import VerificationError
from fgvc.runtimes import REFERENCE
from fgvc.runtimes.base import Runtime, rows
from fgvc_export.checks.stages import open_stages, results_of
from fgvc_export.checks.statistics import paired_difference
from fgvc_export.checks.threshold import Logits, Values, choose_threshold, losses, upper_bound
from fgvc_export.heldout import Views

logger = logging.getLogger(__name__)

# The first stage costs a quarter of a plain model, so past this share the cascade saves nothing.
_MOST_SENT_ON = 0.75
_MOST_BOX_SHIFT = 0.02
# Of its side. Training shifts its zooms twice as far.
_SAME_ZOOM = 0.05


class _Outputs(NamedTuple):
    """Of one variant on one runtime, as [photos, views, ...]. Some are empty in some bundles."""

    runtime: Runtime
    full: Logits
    small: Logits
    leads: Values
    boxes: NDArray[np.float32]


def within_budget(bundle: Bundle, views: Views, max_drop: float, only_int8: bool) -> Manifest:
    """The manifest with its records and the cascade's threshold. Raises past `max_drop`.

    With `only_int8`, the other variants keep their threshold, and so their answers.
    """
    manifest = bundle.manifest.model_copy(update={"max_drop": max_drop})
    labels, variants = views.labels[:, None], _run_all(bundle, views)
    _require_steady_boxes(variants)
    reference, records = variants[0].full, list[Verification]()

    def record(graph: str, runtime: Runtime, logits: Logits, sent_on: float | None = None) -> None:
        correct = logits.argmax(2) == labels
        records.append(
            Verification(
                graph=graph,
                variant=runtime.file.precision,
                runtime=runtime.name,
                device=runtime.device,
                emulated=False,
                photos=len(labels),
                views=logits.shape[1],
                max_logit_error=float(np.abs(logits - reference).max()),
                top1_disagreements=int((logits.argmax(2) != reference.argmax(2)).sum()),
                accuracy=100 * float(correct.mean()),
                accuracy_change=paired_difference(correct, reference.argmax(2) == labels),
                sent_on=sent_on,
            )
        )
        logger.info(
            "Measured %s as %s on %d photos in %d view(s): top-1 changes by %s points%s.",
            *("the cascade" if graph == CASCADE else runtime.file.path.name, runtime),
            *(len(labels), logits.shape[1], records[-1].accuracy_change),
            "" if sent_on is None else f", and {sent_on:.0%} go on to the full model",
        )

    for stages in variants[1:]:
        runtime, name = stages.runtime, stages.runtime.file.path.name
        record(MAIN_GRAPH, runtime, stages.full)
        measured, expected = losses(reference, labels, stages.full)
        if (drop := 100 * max(measured.mean(), expected.mean())) <= max_drop:
            if (bound := upper_bound(expected.mean(1))) > max_drop:
                logger.warning(
                    "With only %d held-out photos, it could lose up to %.1f points on new ones. "
                    "Name more photos with --data DIR, or check it with fgvc-eval.",
                    *(len(labels), bound),
                )
            continue
        loss = (
            f"{name} loses {drop:.1f} points of top-1 accuracy on the {runtime.name} runtime, "
            f"measured or expected, and --max-drop is {max_drop:g}."
        )
        variants = [other for other in variants if other is not stages]
        if not any(other.runtime.file.path.name == name for other in variants):
            raise VerificationError(
                f"{loss} No bundle was written. Raise --max-drop, or export to a new --out without "
                "--int8."
            )
        logger.warning("%s So that runtime will not serve it.", loss)
        manifest = _without_int8(manifest, runtime.name)
    if not variants[0].leads.size:
        return manifest.with_records(records)

    # A precision's runtimes share the highest threshold that any of them needs.
    thresholds: dict[Precision, float] = {}
    if only_int8:
        variants, kept = variants[1:], manifest.cascade_threshold
        thresholds["fp32"] = np.inf if kept is None else kept
    for runtime, full, small, leads, _ in variants:
        own = choose_threshold(leads, small, full, reference, labels, max_drop)
        thresholds[runtime.file.precision] = max(own, thresholds.get(runtime.file.precision, own))
    for runtime, full, small, leads, _ in variants:
        sure = leads > thresholds[runtime.file.precision]
        sent_on = 1 - float(sure.mean())
        # A glance runs anyway, to find the subject, so whatever it answers is a gain.
        if sent_on > _MOST_SENT_ON and not manifest.glances:
            raise VerificationError(
                f"To stay within --max-drop {max_drop:g} on new photos, the cascade would send "
                f"{sent_on:.0%} of them on to the full model, which saves nothing. No bundle was "
                "written. "
                + (
                    "INT8 takes its share of that budget first. "
                    if runtime.file.precision == "int8"
                    else ""
                )
                + f"Raise --max-drop, name more than these {len(labels)} held-out photos with "
                "--data DIR, train for more epochs, or export to a new --out with fewer of "
                "--cascade and --int8."
            )
        record(CASCADE, runtime, np.where(sure[..., None], small, full), sent_on)
    found = {precision: value for precision, value in thresholds.items() if np.isfinite(value)}
    chosen = {"cascade_threshold": found.get("fp32"), "int8_threshold": found.get("int8")}
    return manifest.with_records(records).model_copy(update=chosen)


def _without_int8(manifest: Manifest, runtime: str) -> Manifest:
    for name, graph in manifest.graphs.items():
        variants = (
            v.model_copy(update={"runtimes": tuple(r for r in v.runtimes if r != runtime)})
            if v.name == "int8"
            else v
            for v in graph.variants
        )
        manifest = manifest.with_variants(name, variants)
    return manifest


def _require_steady_boxes(variants: Sequence[_Outputs]) -> None:
    """A method's own regions, against those of the first variant."""
    for variant in variants:
        errors = np.abs(variant.boxes - variants[0].boxes)
        if errors.size and (shift := np.median(errors.max((2, 3)))) > _MOST_BOX_SHIFT:
            raise VerificationError(
                f"{variant.runtime.file.path.name} moves the typical photo's regions by "
                f"{shift:.0%} of its side. No bundle was written. Export to a new --out without "
                "--int8."
            )


def _run_all(bundle: Bundle, views: Views) -> list[_Outputs]:
    """FP32's outputs, and then those of INT8 on each of its runtimes."""
    listed = bundle.manifest.graphs[MAIN_GRAPH].variants
    choices: list[tuple[str, Precision]] = [(REFERENCE, "fp32")]
    choices += [(name, v.name) for v in listed if v.name == "int8" for name in v.runtimes]
    with ExitStack() as stack:
        opened = [stack.enter_context(open_stages(bundle, *choice)) for choice in choices]
        streams = map(results_of, opened, tee(views.images(), len(opened)))
        found = [
            [_outputs(result, same[0], c.runtime) for result, c in zip(same, opened, strict=True)]
            for same in zip(*streams, strict=True)
        ]

    def by_photo(each: Sequence[object]) -> NDArray[Any]:
        values = np.array([value for value in each if value is not None])
        return values.reshape(-1, views.each, *values.shape[1:])

    return [
        _Outputs(classifier.runtime, *map(by_photo, zip(*own, strict=True)))
        for classifier, own in zip(opened, zip(*found, strict=True), strict=True)
    ]


def _outputs(result: StageResult, reference: StageResult, runtime: Runtime) -> tuple[object, ...]:
    """One view's share of `_Outputs`.

    Rounding moves a zoom by a pixel or two, which changes close calls either way, and would count
    as a loss. So such a zoom is replaced by the reference's. One that moved further counts in full.
    """
    row, first = result.row, result.first
    moved = np.subtract(
        result.picture.frame.box.shares_of(reference.picture.frame.box), (0, 0, 1, 1)
    )
    if 0 < np.abs(moved).max() < _SAME_ZOOM:
        (row,) = rows(runtime.run([reference.picture.pixels]))
    return row["logits"], first and first.row["logits"], first and lead(first), row.get("boxes")
