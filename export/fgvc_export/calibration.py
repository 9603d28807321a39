"""Calibrating a written bundle: each graph is run as it will be served, in each precision."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from fgvc.agreement import Outputs
from fgvc.bundle import Bundle
from fgvc.calibration import CLASS_MEANS_FILE, Vector
from fgvc.cascade import shrink
from fgvc.colour import Pixels
from fgvc.files import sha256
from fgvc.images import decode
from fgvc.machine import usable_cores
from fgvc.manifest import MAIN_GRAPH, PAIR_GRAPH, Calibration, Manifest
from fgvc.parallel import chunks, map_ahead
from fgvc.progress import progress_bar
from fgvc.runtimes import Runtime, open_runtime, unavailable
from fgvc.runtimes.base import RuntimeOptions, concatenate
from fgvc_export.fitting import Labels, class_means, class_sums, fit_familiarity, fit_temperature
from fgvc_train.data import Photo, PhotoSet

logger = logging.getLogger(__name__)

FEWEST_PHOTOS = 4
_BATCH = 16
_PARTNERS = 128


class _Results(NamedTuple):
    outputs: dict[Runtime, Outputs]
    labels: Labels


def calibrated(bundle: Bundle, held_out: PhotoSet, examples: PhotoSet) -> Manifest:
    """The bundle's manifest with its calibrations. The class means are those of `examples`."""
    manifest, count = bundle.manifest, len(held_out.photos)
    if count < FEWEST_PHOTOS:
        logger.warning(
            'With %d held-out photos, probabilities stay uncalibrated and no photo is "unknown". '
            "Export again with --data DIR: five labelled photos of each class will do.",
            count,
        )
        return manifest
    with ExitStack() as stack:
        runtimes = [stack.enter_context(closing(runtime)) for runtime in _open_all(bundle)]
        singles = [runtime for runtime in runtimes if runtime.file.graph_name != PAIR_GRAPH]
        exact = [runtime for runtime in singles if runtime.file.precision == "fp32"]
        results = _run(singles, held_out, manifest)
        # Without examples of every class, the held-out photos stand in for them.
        own = {photo.label for photo in examples.photos} != set(manifest.labels)
        typical = results if own else _run(exact, examples, manifest)
        sums: dict[str, Vector] = {
            runtime.file.graph_name: class_sums(
                typical.outputs[runtime]["embedding"], typical.labels, len(manifest.labels)
            )
            for runtime in exact
        }
        calibrations = [
            Calibration(
                graph=runtime.file.graph_name,
                variant=runtime.file.precision,
                temperature=fit_temperature(outputs["logits"], results.labels),
                familiarity=fit_familiarity(
                    outputs, sums[runtime.file.graph_name], results.labels if own else None
                ),
            )
            for runtime, outputs in results.outputs.items()
        ]
        calibrations += [_of_pairs(r, held_out, manifest) for r in runtimes if r not in singles]

    path = bundle.folder / CLASS_MEANS_FILE
    np.savez(path, allow_pickle=False, **{graph: class_means(s) for graph, s in sums.items()})
    digests = "".join(sorted(photo.digest for photo in held_out.photos))
    manifest = manifest.model_copy(
        update={
            "calibrations": tuple(calibrations),
            "calibrated_on": hashlib.sha256(digests.encode()).hexdigest()[:16],
            "files": manifest.files | {path.name: sha256(path)},
        }
    )
    logger.info(
        'Calibrated on %d held-out photos: the temperature is %.2f, and "unknown" will flag about '
        "5 %% of photos like them.",
        *(count, next(c.temperature for c in calibrations if c.graph == MAIN_GRAPH)),
    )
    return manifest


def _open_all(bundle: Bundle) -> Iterator[Runtime]:
    """FP16 shares FP32's calibration, and TensorRT's INT8 the CPU's."""
    options = RuntimeOptions()
    floats = "cpu" if unavailable("cuda", options) else "cuda"
    for graph in bundle.manifest.graphs:
        yield open_runtime(bundle, graph, floats, "fp32", options)
        if "int8" in bundle.variants(graph, "cpu").values():
            yield open_runtime(bundle, graph, "cpu", "int8", options)


def _batches(photos: PhotoSet, manifest: Manifest) -> Iterator[list[Pixels]]:
    def pixels(photo: Photo) -> Pixels:
        return decode(photos.source(photo), manifest.preprocessing.frame).pixels

    with progress_bar() as bar:
        tracked = bar.track(photos.photos, description="Calibrating")
        yield from chunks(map_ahead(pixels, tracked, usable_cores(), _BATCH), _BATCH)


def _labels(photos: PhotoSet, manifest: Manifest) -> Labels:
    numbers = {label: number for number, label in enumerate(manifest.labels)}
    return np.array([numbers[photo.label] for photo in photos.photos])


def _run(runtimes: list[Runtime], photos: PhotoSet, manifest: Manifest) -> _Results:
    parts: dict[Runtime, list[Outputs]] = {runtime: [] for runtime in runtimes}
    for batch in _batches(photos, manifest):
        for runtime, found in parts.items():
            found.append(runtime.run([shrink(image, runtime.file.graph.size) for image in batch]))
    outputs = {runtime: concatenate(found) for runtime, found in parts.items()}
    return _Results(outputs, _labels(photos, manifest))


def _of_pairs(runtime: Runtime, photos: PhotoSet, manifest: Manifest) -> Calibration:
    photos = photos.spread(_PARTNERS)
    logits = [
        runtime.run(batch, batch[1:] + batch[:1])["logits"] for batch in _batches(photos, manifest)
    ]
    temperature = fit_temperature(np.concatenate(logits), _labels(photos, manifest))
    return Calibration(graph=PAIR_GRAPH, variant="fp32", temperature=temperature)
