"""A request's stay: its upload, its admission, and its end when nobody waits for it any more."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from math import inf
from typing import Self, TypeVar

from fastapi import Request

from fgvc_serve.errors import RequestError, client_left
from fgvc_serve.http.uploads import UploadReader
from fgvc_serve.inference.model import ServedModel
from fgvc_serve.inference.service import Service

T = TypeVar("T")
R = TypeVar("R")

_UNWATCHED_SECONDS = 0.05


class Visit:
    """Refuses at once if there is no room. A `with` block holds its upload's memory."""

    def __init__(self, service: Service, request: Request, model: str | None) -> None:
        self._service, self._request = service, request
        chosen = service.model(model)
        self._name = request.scope["fgvc.model"] = chosen.card.name
        service.require_room(chosen)
        self.upload = UploadReader(request, service.limits, service.buffer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.upload.close()

    @asynccontextmanager
    async def admitted(self, images: int, timeout: float | None) -> AsyncIterator[ServedModel]:
        """Once the upload is complete, so that a slow client holds no place and no old model."""
        service, loop = self._service, asyncio.get_running_loop()
        model = self._model = service.model(self._name)
        service.require_room(model, images)
        if self.upload.seconds:
            model.metrics.seconds["upload"].observe(self.upload.seconds)
            self.upload.seconds = 0
        self._end = loop.time() + (timeout or inf)
        service.admitted += images
        self._watching: asyncio.Task[None] | None = None
        # Most requests are over before then, and are spared a task.
        timer = loop.call_later(_UNWATCHED_SECONDS, self._start_watching)
        try:
            with model.in_use(images):
                async with asyncio.timeout_at(self._next_deadline()) as self._deadline:
                    yield model
        except TimeoutError:
            if not self._end:
                raise client_left() from None
            is_clients = self._deadline.when() == self._end
            seconds = timeout if is_clients else service.limits.timeout
            detail = (
                f"There was no answer within {seconds:g} s, so the work was dropped. Try again."
            )
            raise RequestError(408 if is_clients else 504, "timeout", detail) from None
        finally:
            timer.cancel()
            if self._watching:
                self._watching.cancel()
            service.admitted -= images

    async def each(self, items: Sequence[T], work: Callable[[T], Awaitable[R]]) -> list[R]:
        """A few at a time, so that single requests pass a long batch.

        Each result renews the server's timeout, though not the client's own.
        """
        results: dict[int, R] = {}
        remaining = enumerate(items)

        async def lane() -> None:
            for index, item in remaining:
                results[index] = await work(item)
                if not self._deadline.expired() and self._end > asyncio.get_running_loop().time():
                    self._deadline.reschedule(self._next_deadline())

        try:
            async with asyncio.TaskGroup() as lanes:
                for _ in items[: self._model.window]:
                    lanes.create_task(lane())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [results[index] for index in range(len(items))]

    def _next_deadline(self) -> float:
        return min(self._end, asyncio.get_running_loop().time() + self._service.limits.timeout)

    def _start_watching(self) -> None:
        self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._end = 0
        if not self._deadline.expired():
            self._deadline.reschedule(0)
