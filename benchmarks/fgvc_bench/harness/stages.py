"""What each of a bundle's graphs is given for some photos, and the rate that follows from it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from fgvc.answers import StageResult
from fgvc.bundle.manifest import Manifest
from fgvc.cascade import Call, Route, Step
from fgvc.classifier import Classifier
from fgvc.images.colour import Pixels
from fgvc.runtimes.base import rows


def first_call(manifest: Manifest, body: bytes) -> Call:
    """The decoding that every upload needs. A zoom is cut later, and may decode it again."""
    return Route(manifest, {}, None).start(body)(None)


def inputs_by_graph(classifier: Classifier, bodies: Iterable[bytes]) -> dict[str, list[Pixels]]:
    """A photo may take several glances, and need not reach the full model."""
    inputs: dict[str, list[Pixels]] = defaultdict(list)
    for body in bodies:
        step: Step | StageResult = classifier.route.start(body)
        while not isinstance(step, StageResult):
            call = step(None)
            inputs[call.graph] += (pixels := [picture.pixels for picture in call.pictures])
            step = call.then(list(rows(classifier.runtimes[call.graph].run(pixels))))
    return dict(inputs)


def combined_rate(rates: Mapping[str, float], uses: Mapping[str, float]) -> float:
    """Photos/s on one device, from each graph's images/s and its mean images for a photo."""
    return 1 / sum(count / rates[graph] for graph, count in uses.items())
