"""What INT8 and the cascade cost in accuracy, held to one budget.

With 100 held-out photos, one changed answer is a whole point. So where photos are few, each is
also judged in some of its training views.
"""

import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from fgvc.bundle import Bundle
from fgvc.bundle.calibration import Judge, is_unknown
from fgvc.bundle.manifest import CASCADE, MAIN_GRAPH, SMALL_GRAPH, Manifest, Verification
from fgvc.cascade import is_sure, margins, shrink
from fgvc.errors import VerificationError
from fgvc.images.colour import Pixels
from fgvc.runtimes import Runtime, open_runtime
from fgvc.runtimes.base import RuntimeOptions, rows
from fgvc_export.checks.fitting import fit_temperature
from fgvc_export.checks.statistics import paired_difference

logger = logging.getLogger(__name__)

Logits = NDArray[np.float32]  # [photos, views, classes]

# The first stage costs a quarter of a plain model, so past this share the cascade saves nothing.
_MOST_SENT_ON = 0.75
_MOST_BOX_SHIFT = 0.02


class _Stages(NamedTuple):
    """One variant on one runtime."""

    runtime: Runtime
    full: Logits
    small: Logits | None  # NaN where it does not know the photo, which then goes on


def judged(bundle: Bundle, photos: Iterable[tuple[Pixels, int]], max_drop: float) -> Manifest:
    """The manifest with its records and the cascade's threshold. Raises past `max_drop`.

    `photos` gives each photo's views and its label.
    """
    manifest = bundle.manifest.model_copy(update={"max_drop": max_drop})
    labels, variants = _run_all(bundle, photos)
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
            "Judged %s as %s on %d photos in %d view(s): top-1 changes by %s points%s.",
            *("the cascade" if graph == CASCADE else runtime.file.path.name, runtime),
            *(len(labels), logits.shape[1], records[-1].accuracy_change),
            "" if sent_on is None else f", and {sent_on:.0%} go on to the full model",
        )

    for stages in variants[1:]:
        runtime, name = stages.runtime, stages.runtime.file.path.name
        record(MAIN_GRAPH, runtime, stages.full)
        drop = max(100 * float(lost.mean()) for lost in _losses(reference, labels, stages.full))
        if drop <= max_drop:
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
    cascades = [(runtime, full, small) for runtime, full, small in variants if small is not None]
    if not cascades:
        return manifest.with_records(records)

    threshold = max(
        choose_threshold(small, full, reference, labels, max_drop) for _, full, small in cascades
    )
    for runtime, full, small in cascades:
        sure = is_sure(small, threshold)
        sent_on = 1 - float(sure.mean())
        if sent_on > _MOST_SENT_ON:
            raise VerificationError(
                f"To stay within --max-drop {max_drop:g}, the cascade would send {sent_on:.0%} of "
                "photos on to the full model, which saves nothing. No bundle was written. "
                + ("INT8 takes its share of that budget first. " if len(variants) > 1 else "")
                + "Raise --max-drop, train for more epochs, or export to a new --out with fewer of "
                "--cascade and --int8."
            )
        record(CASCADE, runtime, np.where(sure[..., None], small, full), sent_on)
    if manifest.cascade_threshold not in (None, threshold):
        logger.info("The cascade's threshold is now %.3g, to fit the budget.", threshold)
    return manifest.with_records(records).model_copy(update={"cascade_threshold": threshold})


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


def choose_threshold(
    small: Logits, full: Logits, reference: Logits, labels: NDArray[np.int64], max_drop: float
) -> float:
    """The lowest margin such that it, and every higher one, keeps both estimates within budget."""
    # Photos that go on whatever their margin sort last, and cost what the full model does.
    goes_on = np.isnan(small[..., 0])
    leads = np.where(goes_on, 0, margins(small)).ravel()
    small = np.where(goes_on[..., None], full, small)
    order, within = np.argsort(-leads, kind="stable"), np.ones(len(leads) + 1, dtype=bool)
    for early, late in zip(*(_losses(reference, labels, x) for x in (small, full)), strict=True):
        # drops[k]: with the k surest answered early
        drops = 100 * np.cumsum([late.sum(), *(early - late)[order]]) / len(leads)
        within &= drops <= max_drop + 1e-9
    answered = max(int(np.logical_and.accumulate(within).sum()) - 1, 0)
    # A sample in which nothing went wrong says nothing of photos less sure than all of it.
    return float(leads[order[min(answered, max(int((~goes_on).sum()) - 1, 0))]])


def _losses(
    reference: Logits, labels: NDArray[np.int64], candidate: Logits
) -> list[NDArray[np.float64]]:
    """Two estimates, for each view, of the correct answers that `candidate` loses.

    One is measured with the labels, and luck can hide a loss from it. The other is what the
    reference's own calibrated probabilities expect. That one varies far less, and errs on the safe
    side: it never credits the candidate with knowing better.
    """
    labels = np.broadcast_to(labels, reference.shape[:2]).ravel()
    reference, candidate = (x.reshape(len(labels), -1) for x in (reference, candidate))
    rows, one_hot = np.arange(len(labels)), labels[:, None] == np.arange(reference.shape[1])
    expected = softmax(reference / fit_temperature(reference, labels), axis=1)
    return [
        truth[rows, reference.argmax(1)] - truth[rows, candidate.argmax(1)]
        for truth in (one_hot.astype(np.float64), expected)
    ]


def _require_steady_boxes(boxes: Mapping[Runtime, NDArray[np.float32]]) -> None:
    """The first runtime's are the reference."""
    for runtime, found in boxes.items():
        shift = np.median(np.abs(found - next(iter(boxes.values()))).max((1, 2)))
        if shift > _MOST_BOX_SHIFT:
            raise VerificationError(
                f"{runtime.file.path.name} moves the typical photo's regions by {shift:.0%} of its "
                "side. No bundle was written. Export to a new --out without --int8."
            )


def _run_all(
    bundle: Bundle, photos: Iterable[tuple[Pixels, int]]
) -> tuple[NDArray[np.int64], list[_Stages]]:
    """The labels [photos, 1], and the logits of FP32 and then of each INT8 variant."""
    manifest = bundle.manifest
    graphs = [graph for graph in (MAIN_GRAPH, SMALL_GRAPH) if graph in manifest.graphs]
    variants = manifest.graphs[MAIN_GRAPH].variants
    choices = [
        ("cpu", "fp32"),
        *((name, v.name) for v in variants if v.name == "int8" for name in v.runtimes),
    ]
    with ExitStack() as stack:
        opened: list[Mapping[str, Runtime]] = [
            {
                graph: stack.enter_context(
                    closing(open_runtime(bundle, graph, *choice, RuntimeOptions()))
                )
                for graph in graphs
            }
            for choice in choices
        ]
        judges = {
            first: Judge.of(bundle, SMALL_GRAPH, first.file.precision)
            for group in opened
            if (first := group.get(SMALL_GRAPH))
        }
        labels = []
        boxes: dict[Runtime, list[NDArray[np.float32]]] = {}
        logits: dict[Runtime, list[Logits]] = {r: [] for group in opened for r in group.values()}
        for views, label in photos:
            labels.append([label])
            for runtime, found in logits.items():
                images = [shrink(view, runtime.file.graph.size) for view in views]
                outputs = runtime.run(images)
                if not all(np.isfinite(values).all() for values in outputs.values()):
                    raise VerificationError(
                        f"{runtime.file.path.name} gives NaN or infinity. No bundle was written."
                    )
                found.append(outputs["logits"])
                if runtime in judges:
                    unknown = [
                        bool(is_unknown(judges[runtime].margin(row))) for row in rows(outputs)
                    ]
                    found[-1][unknown] = np.nan
                if "boxes" in outputs:
                    boxes.setdefault(runtime, []).append(outputs["boxes"])
    _require_steady_boxes({runtime: np.concatenate(found) for runtime, found in boxes.items()})
    return np.array(labels), [
        _Stages(
            group[MAIN_GRAPH],
            np.stack(logits[group[MAIN_GRAPH]]),
            np.stack(logits[group[SMALL_GRAPH]]) if SMALL_GRAPH in group else None,
        )
        for group in opened
    ]
