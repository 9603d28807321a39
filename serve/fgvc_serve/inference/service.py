"""One worker's models, and the admission of requests to them."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from typing import Self

from fgvc_serve.errors import RequestError, overloaded
from fgvc_serve.http.uploads import Buffer
from fgvc_serve.inference.decoding import Decoder, Lock
from fgvc_serve.inference.graph import Infer
from fgvc_serve.inference.host import Host, Hosted
from fgvc_serve.inference.model import Description, ServedModel
from fgvc_serve.metrics import RELOADS, exposition
from fgvc_serve.settings import Limits


class Service:
    def __init__(
        self,
        limits: Limits,
        decoders: int,
        reload: Callable[[str], Awaitable[None]],
        lane: Lock = nullcontext,
    ) -> None:
        """`reload` has the named model loaded anew, and installed in every worker."""
        self.limits, self.reload_here = limits, reload
        self.models: dict[str, ServedModel] = {}
        self.decoder = Decoder(decoders, limits, lane)
        self.buffer = Buffer()
        self.admitted = 0

    @classmethod
    def beside(cls, host: Host, limits: Limits, decoders: int) -> Self:
        """In the process that holds the models."""

        async def switch(hosted: Hosted) -> None:
            if old := service.install(hosted.description, hosted.batchers):
                await old.until_idle()

        service = cls(limits, decoders, lambda name: host.reload(name, switch))
        for hosted in host.models.values():
            service.install(hosted.description, hosted.batchers)
        return service

    def install(self, description: Description, graphs: Mapping[str, Infer]) -> ServedModel | None:
        """Returns the model that it replaces, which finishes the requests that it has."""
        name = description.card.name
        old = self.models.get(name)
        self.models[name] = ServedModel(description, graphs, self.decoder)
        return old

    def model(self, name: str | None) -> ServedModel:
        if name is None:
            return next(iter(self.models.values()))
        if name not in self.models:
            raise RequestError(404, "unknown_model", "There is no such model. /models lists them.")
        return self.models[name]

    async def reload(self, name: str) -> None:
        try:
            await self._reload_everywhere(name)
        except RequestError:
            RELOADS.labels(name, "failed").inc()
            raise
        RELOADS.labels(name, "succeeded").inc()

    async def _reload_everywhere(self, name: str) -> None:
        await self.reload_here(name)

    async def gather_metrics(self) -> bytes:
        return await asyncio.to_thread(exposition)

    async def require_ready(self, *models: ServedModel) -> None:
        checks = (model.works(self.limits.timeout) for model in models or self.models.values())
        if not all(await asyncio.gather(*checks)):
            raise RequestError(503, "not_ready", "A model fails to run. See the log.")

    def require_room(self, model: ServedModel, images: int = 1) -> None:
        """What is admitted should be answered well within the timeout, so no work is wasted."""
        backlog = model.backlog
        too_slow = backlog.images >= model.window and backlog.seconds > self.limits.timeout / 2
        if too_slow or self.admitted + images > self.limits.max_queue:
            raise overloaded("The queue is full.")
