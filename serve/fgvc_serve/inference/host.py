"""The loaded models, in the one process that holds them: loading, warming and replacing each."""

import asyncio
import gc
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack

import numpy as np

from fgvc._support.parallel import in_own_thread
from fgvc.bundle.probes import probe_images
from fgvc.classifier import Classifier
from fgvc.errors import FgvcError, VerificationError
from fgvc_serve.errors import RequestError
from fgvc_serve.inference.batching import Batcher
from fgvc_serve.inference.model import Description, ModelCard

logger = logging.getLogger(__name__)

_SECONDS_TO_CLOSE = 2

# Opens a model's bundle as it is on disk now.
Loader = Callable[[], Classifier]


class Hosted:
    """A model that has answered once on each of its graphs."""

    def __init__(self, name: str, load: Loader) -> None:
        with ExitStack() as opened:
            classifier = self._classifier = opened.enter_context(load())
            seconds = _warm_up(classifier)
            opened.pop_all()
        self.description = Description(ModelCard.of(name, classifier), classifier.route, seconds)
        self.batchers = {graph: Batcher(runtime) for graph, runtime in classifier.runtimes.items()}
        logger.info("%s (%s): %s.", name, classifier.manifest.version, classifier)

    def close(self) -> None:
        for batcher in self.batchers.values():
            batcher.close()
        self._classifier.close()


class Host:
    def __init__(self, loaders: Mapping[str, Loader]) -> None:
        self._loaders = loaders
        self.models = {name: Hosted(name, load) for name, load in loaders.items()}
        # One change at a time, so that at most one model is in memory twice.
        self._reloading = asyncio.Lock()
        # Held while workers are told of models.
        self.changing = asyncio.Lock()

    async def reload(self, name: str, switch: Callable[[Hosted], Awaitable[None]]) -> None:
        """`switch` sends new requests to the new model, and returns once the old one is idle."""
        async with self._reloading:
            try:
                new = await asyncio.to_thread(Hosted, name, self._loaders[name])
            except Exception as error:
                expected = isinstance(error, FgvcError | OSError)
                logger.error("%s was not reloaded. %s", name, error, exc_info=not expected)
                detail = f"The model '{name}' stays as it was. {error}"
                raise RequestError(409, "reload_failed", detail) from error
            async with self.changing:
                old, self.models[name] = self.models[name], new
                await switch(new)
            # A model that hangs never closes.
            await asyncio.wait([in_own_thread(old.close)], timeout=_SECONDS_TO_CLOSE)
            del old
            gc.collect()


def _warm_up(classifier: Classifier) -> float:
    """The seconds that its slowest graph takes for one image."""
    seconds = []
    for runtime in classifier.runtimes.values():
        graph = runtime.file.graph
        images = [probe_images(1, graph.size, graph.size)] * len(graph.inputs)
        started = time.perf_counter()
        outputs = runtime.run(*images)
        seconds.append(time.perf_counter() - started)
        shapes = {name: values.shape[1:] for name, values in outputs.items()}
        if shapes != graph.outputs or not np.isfinite(outputs["logits"]).all():
            raise VerificationError(
                f"{runtime.file.path} does not give the outputs that its manifest describes. "
                "Export it again."
            )
    return max(seconds)
