"""What the HTTP routes work with: one process's models, its decoder and its load."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext

from fgvc.cascade import Route
from fgvc_serve.errors import RequestError, overloaded
from fgvc_serve.inference.decoding import Decoder, Lock
from fgvc_serve.inference.graph import Infer
from fgvc_serve.inference.model import ModelCard, ServedModel
from fgvc_serve.settings import Limits


class Service(ABC):
    """Reloads and metrics concern the whole server, so each process layout has a subclass."""

    def __init__(self, limits: Limits, decoders: int, large_image_lock: Lock = nullcontext) -> None:
        self.limits = limits
        self.models: dict[str, ServedModel] = {}
        self.decoder = Decoder(decoders, limits, large_image_lock)
        self.upload_bytes = 0  # held by all uploads
        self.admitted_images = 0

    @abstractmethod
    async def reload(self, name: str) -> None:
        """Loads a model again from its folder, and switches the whole server to it."""

    @abstractmethod
    async def metrics(self) -> bytes:
        """The whole server's metrics, in Prometheus's text format."""

    def set_model(
        self, card: ModelCard, route: Route, seconds_per_image: float, graphs: Mapping[str, Infer]
    ) -> ServedModel | None:
        """Returns the model that it replaces, which still finishes the requests that it has."""
        old = self.models.get(card.name)
        self.models[card.name] = ServedModel(card, route, seconds_per_image, graphs, self.decoder)
        return old

    def model(self, name: str | None) -> ServedModel:
        if name is None:
            return next(iter(self.models.values()))
        if name not in self.models:
            raise RequestError(404, "unknown_model", "There is no such model. /models lists them.")
        return self.models[name]

    async def require_ready(self, *models: ServedModel) -> None:
        checks = (model.is_ready(self.limits.timeout) for model in models or self.models.values())
        if not all(await asyncio.gather(*checks)):
            detail = "A model is failing to run. The server's log has the cause."
            raise RequestError(503, "not_ready", detail)

    def require_capacity(self, model: ServedModel, images: int = 1) -> None:
        """Refuses work that would not finish well within the timeout, since it would be wasted."""
        backlog = model.backlog
        too_slow = backlog.images >= model.concurrency and backlog.seconds > self.limits.timeout / 2
        if too_slow or self.admitted_images + images > self.limits.max_queue:
            raise overloaded("The queue is full.")
