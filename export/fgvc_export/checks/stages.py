"""Both stages' results for each photo, along the route that serves it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import inf

from fgvc.answers import StageResult
from fgvc.bundle import Bundle
from fgvc.bundle.manifest import SMALL_GRAPH, Precision
from fgvc.classifier import Classifier
from fgvc.errors import ImageError
from fgvc.images.formats import ImageSource
from fgvc.runtimes.base import RuntimeOptions


def open_stages(bundle: Bundle, runtime: str | Sequence[str], precision: Precision) -> Classifier:
    """Its first stage, if it has one, sees every photo and answers none."""
    threshold = inf if SMALL_GRAPH in bundle.manifest.graphs else None
    bundle = replace(bundle, manifest=bundle.manifest.with_threshold(threshold))
    return Classifier(bundle, runtime, precision, cascade=True, options=RuntimeOptions())


def results_of(classifier: Classifier, images: Iterable[ImageSource]) -> Iterator[StageResult]:
    for result in classifier.results(images, classifier.route):
        if isinstance(result, ImageError):
            raise result
        yield result
