"""From uploaded bytes to answers: admission, decoding off the event loop, then the model."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from fgvc.answers import Answer, answer, pair_answers
from fgvc.cascade import Prepared
from fgvc.errors import FgvcError
from fgvc.manifest import PAIR_GRAPH
from fgvc_serve.models import ServedModel
from fgvc_serve.problems import Problem, RequestError, as_request_error
from fgvc_serve.settings import Limits
from fgvc_serve.uploads import Upload


class Service:
    def __init__(self, models: Sequence[ServedModel], limits: Limits, decoders: int) -> None:
        self.models = {model.card.name: model for model in models}
        self.limits = limits
        self._default = models[0]
        self._decoders = ThreadPoolExecutor(decoders, "fgvc-decode")
        self._admitted = 0

    def model(self, name: str | None) -> ServedModel:
        if name is None:
            return self._default
        if name not in self.models:
            raise RequestError(
                404, "unknown_model", f"There is no such model. Use {', '.join(self.models)}."
            )
        return self.models[name]

    def require_room(self, images: int = 1) -> None:
        if self._admitted + images > self.limits.max_queue:
            raise RequestError(503, "overloaded", "The queue is full. Try again in a moment.")

    async def classify(self, model: ServedModel, content: bytes, top_k: int) -> Answer:
        with self._admit(1):
            return await self._classify(model, content, top_k)

    async def classify_each(
        self, model: ServedModel, uploads: Sequence[Upload], top_k: int
    ) -> list[Answer | Problem]:
        async def result(upload: Upload) -> Answer | Problem:
            if isinstance(upload, RequestError):
                return upload.problem
            try:
                return await self._classify(model, upload, top_k)
            except FgvcError as error:
                return as_request_error(error).problem

        with self._admit(len(uploads)):
            return await asyncio.gather(*map(result, uploads))

    async def classify_pair(
        self, model: ServedModel, contents: Sequence[bytes], top_k: int
    ) -> list[Answer]:
        with self._admit(1):
            pictures = [(await self._prepare(model, content)).picture for content in contents]
            # The two travel as one row of a batch, so other requests' images never meet them.
            row = await model.infer(PAIR_GRAPH, [picture.pixels for picture in pictures])
        return pair_answers(model.card.name, model.manifest, row, pictures, top_k)

    @contextmanager
    def _admit(self, images: int) -> Iterator[None]:
        # Only once an upload is complete, so that slow clients hold no place in the queue.
        self.require_room(images)
        self._admitted += images
        try:
            yield
        finally:
            self._admitted -= images

    async def _classify(self, model: ServedModel, content: bytes, top_k: int) -> Answer:
        # Decoded before it joins a batch, where a bad upload would fail the others.
        picture, inputs = await self._prepare(model, content)
        for stage in model.route.stages:
            row = await model.infer(stage.graph, [inputs[stage.graph]])
            if stage.accepts(row):
                break
        return answer(model.card.name, model.manifest, row, picture, top_k, stage.name)

    def _prepare(self, model: ServedModel, content: bytes) -> asyncio.Future[Prepared]:
        loop = asyncio.get_running_loop()
        return loop.run_in_executor(self._decoders, model.route.prepare, content)
