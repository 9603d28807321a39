"""Calibrating a written bundle: each graph is run as it will be served, in each precision."""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from fgvc._support.files import sha256
from fgvc._support.parallel import chunks
from fgvc._support.progress import progress_bar
from fgvc.answers import Row, StageResult
from fgvc.bundle import Bundle
from fgvc.bundle.agreement import Outputs
from fgvc.bundle.calibration import Vector, class_means_file
from fgvc.bundle.manifest import (
    MAIN_GRAPH,
    PAIR_GRAPH,
    SMALL_GRAPH,
    Calibration,
    Manifest,
    Precision,
)
from fgvc.classifier import Classifier
from fgvc_export.checks.fitting import (
    Labels,
    class_means,
    class_sums,
    fit_familiarity,
    fit_temperature,
)
from fgvc_export.checks.stages import open_stages, results_of
from fgvc_export.checks.verification import FLOAT_RUNTIMES
from fgvc_export.heldout import HeldOut, example_photos
from fgvc_train.data import Photo, PhotoSet
from fgvc_train.data.photos import class_numbers
from fgvc_train.errors import DataError

logger = logging.getLogger(__name__)

_FEWEST_PHOTOS, _STEADY_PHOTOS = 4, 50
_BATCH = 16
_PARTNERS = 128
_ROUNDING = 1e-4  # in a unit vector, between two machines
_REMEDY = "Export again with --data DIR: five photos of each class that it was not trained on."


def obstacle(held_out: HeldOut) -> str | None:
    """Why these photos cannot calibrate a model."""
    if not held_out.surely_unseen:
        return "the model was probably trained on this data set's training split"
    count = len(held_out.photos.photos)
    return f"there are only {count} held-out photos" if count < _FEWEST_PHOTOS else None


def was_calibrated_on(manifest: Manifest, held_out: HeldOut) -> bool:
    photos, labelled = _identities(held_out.photos)
    return manifest.calibrated_on == photos and manifest.labelled_as in (labelled, None)


def calibrated(bundle: Bundle, held_out: HeldOut, learnt: PhotoSet) -> Manifest:
    """The bundle's manifest, calibrated anew. The class means are from `learnt`'s photos."""
    manifest, photos = bundle.manifest, held_out.photos
    if cause := obstacle(held_out):
        logger.warning(f'It stays uncalibrated and never says "unknown", as {cause}. {_REMEDY}')
        return manifest
    examples = _examples(learnt, photos, manifest)
    calibrated_on, labelled_as = _identities(photos)
    anew = {
        "calibrations": (),
        "calibrated_on": calibrated_on,
        "labelled_as": labelled_as,
        "means_from": _identities(examples)[1] if examples else None,
    }
    manifest = _completed(Bundle(bundle.folder, manifest.model_copy(update=anew)), photos, examples)

    count, temperature = len(photos.photos), manifest.calibrations[0].temperature
    logger.info("Calibrated on %d held-out photos: the temperature is %.2f.", count, temperature)
    if not examples:
        logger.warning(f'It never says "unknown", as some classes have too few photos. {_REMEDY}')
    elif count < _STEADY_PHOTOS:
        logger.warning(
            'The threshold for "unknown" was fitted on few photos, so it may flag far more or far '
            f"fewer than 5 % of known photos. Name {_STEADY_PHOTOS} or more with --data DIR."
        )
    else:
        logger.info('"Unknown" will flag about 5 % of photos like those.')
    return manifest


def with_new_variants_calibrated(bundle: Bundle, held_out: HeldOut, learnt: PhotoSet) -> Manifest:
    """On the photos that the others were calibrated on. Their numbers stay as they are."""
    manifest, examples = bundle.manifest, None
    has_new_graph = any(not manifest.calibration(graph, "fp32") for graph in manifest.graphs)
    if has_new_graph and manifest.detects_unknown:
        examples = _examples(learnt, held_out.photos, manifest)
        if not examples:
            raise DataError(
                f"The first stage needs training photos of each class, which are gone from "
                f"{learnt.root}. Name the data set's new folder with --data DIR."
            )
    return _completed(bundle, held_out.photos, examples)


def _identities(photos: PhotoSet) -> tuple[str, str]:
    """Hashes of the photos, and of them with their labels."""
    pairs = sorted((photo.digest, photo.label) for photo in photos.photos)
    texts = "".join(digest for digest, _ in pairs), json.dumps([photos.banner, pairs])
    alone, labelled = (hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts)
    return alone, labelled


def _examples(learnt: PhotoSet, held_out: PhotoSet, manifest: Manifest) -> PhotoSet | None:
    """The photos that give the class means, if there are enough."""
    examples, classes = example_photos(learnt, held_out.root), len(manifest.labels)
    if len({photo.label for photo in examples.photos}) == classes:
        return examples
    # The held-out photos may stand in for them, two or more of each class.
    counts = np.bincount(_labels(held_out.photos, manifest), minlength=classes)
    return held_out if counts.min() >= 2 else None


def _completed(bundle: Bundle, photos: PhotoSet, examples: PhotoSet | None) -> Manifest:
    """With the calibrations that it lacks. `examples` give the means of graphs that have none."""
    manifest, files = bundle.manifest, dict(bundle.manifest.files)
    calibrations, labels = list(manifest.calibrations), _labels(photos.photos, manifest)
    lacking = dict.fromkeys(
        (graph, variant.name)
        for graph, described in manifest.graphs.items()
        for variant in described.variants
        if variant.name in ("fp32", "int8") and not manifest.calibration(graph, variant.name)
    )
    if not lacking:
        return manifest
    with _open(bundle, "fp32") as classifier:
        found = {"fp32": _outputs(classifier, photos)}
        means = {
            g: calibrator.class_means for g, calibrator in classifier.route.calibrators.items()
        }
        if (PAIR_GRAPH, "fp32") in lacking:
            pair = _of_pairs(classifier, photos)
        new = [g for g in found["fp32"] if means[g] is None and (g, "fp32") in lacking]
        if new and examples:
            typical = found["fp32"] if examples is photos else _outputs(classifier, examples)
            for graph in new:
                means[graph] = class_means(_sums(typical[graph], examples, manifest))
                path = bundle.folder / class_means_file(graph)
                np.savez(path, **cast(Any, {graph: means[graph]}))
                files[path.name] = sha256(path)
    if any(precision == "int8" for _, precision in lacking):
        with _open(bundle, "int8") as classifier:
            found["int8"] = _outputs(classifier, photos)
    for graph, precision in lacking:
        if graph == PAIR_GRAPH:
            calibrations.append(pair)
            continue
        outputs, scale = found[precision][graph], None
        if (own_means := means[graph]) is not None:
            # Where these very photos gave the means, each must be taken out of its own.
            own_sums = _sums(found["fp32"][graph], photos, manifest)
            are_own = np.allclose(own_means, class_means(own_sums), rtol=0, atol=_ROUNDING)
            sums, own = (own_sums, labels) if are_own else (own_means, None)
            scale = fit_familiarity(outputs, sums, own)
        temperature = fit_temperature(outputs["logits"], labels)
        calibrations.append(
            Calibration(graph=graph, variant=precision, temperature=temperature, familiarity=scale)
        )
    return manifest.model_copy(update={"calibrations": tuple(calibrations), "files": files})


def _open(bundle: Bundle, precision: Precision) -> Classifier:
    """The float variants share FP32's calibration, and all INT8 engines that of the first."""
    variants = bundle.manifest.graphs[MAIN_GRAPH].variants
    runtimes = next(v.runtimes for v in variants if v.name == precision)[:1]
    return open_stages(bundle, runtimes or FLOAT_RUNTIMES, precision)


def _sums(outputs: Outputs, photos: PhotoSet, manifest: Manifest) -> Vector:
    return class_sums(outputs["embedding"], _labels(photos.photos, manifest), len(manifest.labels))


def _labels(photos: Sequence[Photo], manifest: Manifest) -> Labels:
    return np.array(class_numbers(photos, manifest.labels))


def _results(classifier: Classifier, photos: PhotoSet) -> Iterator[StageResult]:
    with progress_bar() as bar:
        tracked = bar.track(photos.photos, description="Calibrating")
        yield from results_of(classifier, map(photos.source, tracked))


def _outputs(classifier: Classifier, photos: PhotoSet) -> dict[str, Outputs]:
    """By graph."""
    rows: dict[str, list[Row]] = defaultdict(list)
    for result in _results(classifier, photos):
        rows[MAIN_GRAPH].append(result.row)
        if result.first:
            rows[SMALL_GRAPH].append(result.first.row)
    return {
        graph: {name: np.stack([row[name] for row in own]) for name in ("logits", "embedding")}
        for graph, own in rows.items()
    }


def _of_pairs(classifier: Classifier, photos: PhotoSet) -> Calibration:
    photos, runtime = photos.spread(_PARTNERS), classifier.runtimes[PAIR_GRAPH]
    pixels = (result.picture.pixels for result in _results(classifier, photos))
    logits = [runtime.run(b, b[1:] + b[:1])["logits"] for b in chunks(pixels, _BATCH)]
    labels = _labels(photos.photos, classifier.manifest)
    temperature = fit_temperature(np.concatenate(logits), labels)
    return Calibration(graph=PAIR_GRAPH, variant="fp32", temperature=temperature)
