"""Loads, warms up and replaces the models, in the one process that runs them."""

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
from fgvc_serve.inference.model import ModelCard
from fgvc_serve.inference.service import Service
from fgvc_serve.metrics import exposition
from fgvc_serve.settings import Limits

logger = logging.getLogger(__name__)

_SECONDS_TO_CLOSE = 2

# Opens a model's bundle as it is on disk now.
Loader = Callable[[], Classifier]


class LoadedModel:
    """A model's runtimes, which have each run once, and a batcher for each."""

    def __init__(self, name: str, load: Loader) -> None:
        with ExitStack() as opened:
            classifier = self._classifier = opened.enter_context(load())
            self.seconds_per_image = _warm_up(classifier)
            opened.pop_all()
        self.card, self.route = ModelCard.of(name, classifier), classifier.route
        self.batchers = {graph: Batcher(runtime) for graph, runtime in classifier.runtimes.items()}
        logger.info("%s (%s): %s.", name, classifier.manifest.version, classifier)

    def close(self) -> None:
        for batcher in self.batchers.values():
            batcher.close()
        self._classifier.close()


class ModelRepository:
    def __init__(self, loaders: Mapping[str, Loader]) -> None:
        self._loaders = loaders
        self.models = {name: LoadedModel(name, load) for name, load in loaders.items()}
        # One reload at a time, so that at most one model is in memory twice.
        self._reload_lock = asyncio.Lock()
        # Held while models are sent to workers, so that a new worker misses no reload.
        self.switch_lock = asyncio.Lock()

    async def reload(self, name: str, switch: Callable[[LoadedModel], Awaitable[None]]) -> None:
        """`switch` sends new requests to the new model, and returns once the old one is idle."""
        async with self._reload_lock:
            try:
                new = await asyncio.to_thread(LoadedModel, name, self._loaders[name])
            except Exception as error:
                expected = isinstance(error, FgvcError | OSError)
                logger.error("%s was not reloaded. %s", name, error, exc_info=not expected)
                detail = (
                    f"The model '{name}' was not reloaded, and the old one keeps serving. {error}"
                )
                raise RequestError(409, "reload_failed", detail) from error
            async with self.switch_lock:
                old, self.models[name] = self.models[name], new
                await switch(new)
            # A model that hangs never closes.
            await asyncio.wait([in_own_thread(old.close)], timeout=_SECONDS_TO_CLOSE)
            del old
            gc.collect()


class LocalService(Service):
    """The service of a process that runs the models itself."""

    def __init__(self, repository: ModelRepository, limits: Limits, decoders: int) -> None:
        super().__init__(limits, decoders)
        self._repository = repository
        for model in repository.models.values():
            self.set_model(model.card, model.route, model.seconds_per_image, model.batchers)

    async def reload(self, name: str) -> None:
        await self._repository.reload(name, self._switch)

    async def metrics(self) -> bytes:
        return await asyncio.to_thread(exposition)

    async def _switch(self, model: LoadedModel) -> None:
        if old := self.set_model(model.card, model.route, model.seconds_per_image, model.batchers):
            await old.until_idle()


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
