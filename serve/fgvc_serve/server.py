"""Loading the models and serving them, in one process or several."""

import logging
from collections.abc import Mapping
from math import ceil

from fgvc.classifier import Classifier
from fgvc.machine import usable_cores
from fgvc_serve.batching import Batcher
from fgvc_serve.listening import bind, create_server, run_loop, url_of
from fgvc_serve.models import ModelCard, ServedModel
from fgvc_serve.service import Service
from fgvc_serve.settings import Limits
from fgvc_serve.workers import Supervisor

logger = logging.getLogger(__name__)

READY = "Ready on"


def default_workers(classifiers: Mapping[str, Classifier]) -> int:
    """A model on the CPU needs the cores itself. A GPU needs most of them decoding for it."""
    if all(classifier.runtime.device == "cpu" for classifier in classifiers.values()):
        return 1
    return max(1, min(16, usable_cores() - 2))


def serve(
    classifiers: Mapping[str, Classifier], host: str, port: int, workers: int | None, limits: Limits
) -> None:
    """Serve until SIGINT or SIGTERM, then finish what was accepted."""
    for name, classifier in classifiers.items():
        logger.info("%s (%s): %s.", name, classifier.manifest.version, classifier)
    workers = workers or default_workers(classifiers)
    listeners = bind(host, port, workers)
    url = url_of(listeners[0])
    decoders = ceil(usable_cores() / workers)

    def announce() -> None:
        logger.info("%s %s with %d worker(s). Try:", READY, url, workers)
        logger.info("  curl -F file=@photo.jpg %s/classify", url)

    if workers > 1:
        run_loop(Supervisor(classifiers, limits, decoders).serve(listeners, announce))
        return
    models = [
        ServedModel(
            ModelCard.of(name, classifier),
            classifier.manifest,
            {graph: Batcher(runtime) for graph, runtime in classifier.runtimes.items()},
        )
        for name, classifier in classifiers.items()
    ]
    server = create_server(Service(models, limits, decoders))
    announce()
    run_loop(server.serve(listeners))
