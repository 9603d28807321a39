"""Calibrating a written bundle: each graph is run as it will be served, in each precision."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, cast

import numpy as np

from fgvc.agreement import Outputs
from fgvc.bundle import Bundle
from fgvc.calibration import CLASS_MEANS_FILE
from fgvc.cascade import shrink
from fgvc.colour import Pixels
from fgvc.files import sha256
from fgvc.images import decode
from fgvc.machine import usable_cores
from fgvc.manifest import MAIN_GRAPH, PAIR_GRAPH, Calibration, Manifest
from fgvc.parallel import chunks, map_ahead
from fgvc.progress import progress_bar
from fgvc.runtimes import Runtime, open_runtime
from fgvc.runtimes.base import RuntimeOptions, concatenate
from fgvc_export.fitting import Labels, class_means, class_sums, fit_familiarity, fit_temperature
from fgvc_export.heldout import HeldOut, example_photos
from fgvc_export.verification import FLOAT_RUNTIMES
from fgvc_train.data import Photo, PhotoSet
from fgvc_train.data.photos import class_numbers

logger = logging.getLogger(__name__)

_FEWEST_PHOTOS, _STEADY_PHOTOS = 4, 50
_BATCH = 16
_PARTNERS = 128
_REMEDY = "Export again with --data DIR: five photos of each class that it was not trained on."


def obstacle(held_out: HeldOut) -> str | None:
    """Why these photos cannot calibrate a model."""
    if not held_out.surely_unseen:
        return "the model was probably trained on this data set's training split"
    count = len(held_out.photos.photos)
    return f"there are only {count} held-out photos" if count < _FEWEST_PHOTOS else None


def calibrated(bundle: Bundle, held_out: HeldOut, learnt: PhotoSet) -> Manifest:
    """The bundle's manifest with its calibrations. The class means are from `learnt`'s photos."""
    manifest, photos = bundle.manifest, held_out.photos
    if cause := obstacle(held_out):
        logger.warning(f'It stays uncalibrated and never says "unknown", as {cause}. {_REMEDY}')
        return manifest
    labels, classes = _labels(photos.photos, manifest), len(manifest.labels)
    examples = example_photos(learnt, photos.root)
    # Without examples of every class, the held-out photos stand in for them, two or more of each.
    own = len({photo.label for photo in examples.photos}) < classes
    has_means = not own or np.bincount(labels, minlength=classes).min() >= 2
    with ExitStack() as stack:
        runtimes = [stack.enter_context(closing(runtime)) for runtime in _open_all(bundle)]
        singles = [runtime for runtime in runtimes if runtime.file.graph_name != PAIR_GRAPH]
        exact = [runtime for runtime in singles if runtime.file.precision == "fp32"]
        found = _outputs(singles, photos, manifest)
        sums = {}
        if has_means:
            typical = found if own else _outputs(exact, examples, manifest)
            theirs = labels if own else _labels(examples.photos, manifest)
            sums = {
                r.file.graph_name: class_sums(typical[r]["embedding"], theirs, classes)
                for r in exact
            }
        calibrations = []
        for runtime, outputs in found.items():
            graph, precision = runtime.file.graph_name, runtime.file.precision
            scale = fit_familiarity(outputs, sums[graph], labels if own else None) if sums else None
            temperature = fit_temperature(outputs["logits"], labels)
            calibrations.append(
                Calibration(
                    graph=graph, variant=precision, temperature=temperature, familiarity=scale
                )
            )
        calibrations += [_of_pairs(r, photos, manifest) for r in runtimes if r not in singles]

    temperature = next(c.temperature for c in calibrations if c.graph == MAIN_GRAPH)
    logger.info(
        "Calibrated on %d held-out photos: the temperature is %.2f.", len(labels), temperature
    )
    files = dict(manifest.files)
    if sums:
        path = bundle.folder / CLASS_MEANS_FILE
        np.savez(path, **cast(Any, {graph: class_means(total) for graph, total in sums.items()}))
        files[path.name] = sha256(path)
        if len(labels) < _STEADY_PHOTOS:
            logger.warning(
                '"Unknown" aims to flag 5 % of photos like those, but from so few it may be far '
                f"off. For a surer threshold, name {_STEADY_PHOTOS} or more with --data DIR."
            )
        else:
            logger.info('"Unknown" will flag about 5 % of photos like those.')
    else:
        logger.warning(f'It never says "unknown", as some classes have too few photos. {_REMEDY}')
    digests = "".join(sorted(photo.digest for photo in photos.photos))
    identity = hashlib.sha256(digests.encode()).hexdigest()[:16]
    return manifest.model_copy(
        update={"calibrations": tuple(calibrations), "calibrated_on": identity, "files": files}
    )


def _open_all(bundle: Bundle) -> Iterator[Runtime]:
    """The float variants share FP32's calibration, and all INT8 engines ONNX Runtime's."""
    options = RuntimeOptions()
    for graph in bundle.manifest.graphs:
        yield open_runtime(bundle, graph, FLOAT_RUNTIMES, "fp32", options)
        if "int8" in bundle.variants(graph, "cpu"):
            yield open_runtime(bundle, graph, "cpu", "int8", options)


def _batches(photos: PhotoSet, manifest: Manifest) -> Iterator[list[Pixels]]:
    def pixels(photo: Photo) -> Pixels:
        return decode(photos.source(photo), manifest.preprocessing.frame).pixels

    with progress_bar() as bar:
        tracked = bar.track(photos.photos, description="Calibrating")
        yield from chunks(map_ahead(pixels, tracked, usable_cores(), _BATCH), _BATCH)


def _labels(photos: Sequence[Photo], manifest: Manifest) -> Labels:
    return np.array(class_numbers(photos, manifest.labels))


def _outputs(
    runtimes: Sequence[Runtime], photos: PhotoSet, manifest: Manifest
) -> dict[Runtime, Outputs]:
    parts: dict[Runtime, list[Outputs]] = {runtime: [] for runtime in runtimes}
    for batch in _batches(photos, manifest):
        for runtime in runtimes:
            parts[runtime].append(runtime.run([shrink(x, runtime.file.graph.size) for x in batch]))
    return {runtime: concatenate(outputs) for runtime, outputs in parts.items()}


def _of_pairs(runtime: Runtime, photos: PhotoSet, manifest: Manifest) -> Calibration:
    photos = photos.spread(_PARTNERS)
    logits = [runtime.run(b, b[1:] + b[:1])["logits"] for b in _batches(photos, manifest)]
    temperature = fit_temperature(np.concatenate(logits), _labels(photos.photos, manifest))
    return Calibration(graph=PAIR_GRAPH, variant="fp32", temperature=temperature)
