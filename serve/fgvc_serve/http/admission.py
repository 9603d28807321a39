"""Admits a request to the queue, and cancels it when it times out or its client disconnects."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from math import inf
from typing import Self, TypeVar

from fastapi import Request

from fgvc_serve.errors import RequestError
from fgvc_serve.http.errors import client_left
from fgvc_serve.http.uploads import UploadReader
from fgvc_serve.inference.model import ServedModel
from fgvc_serve.inference.service import Service

T = TypeVar("T")
R = TypeVar("R")

_UNWATCHED_SECONDS = 0.05


class RequestContext:
    """Raises at once if the queue is full. A `with` block holds the upload's memory."""

    def __init__(self, service: Service, request: Request, model: str | None) -> None:
        self._service, self._request = service, request
        chosen = service.model(model)
        self._name = request.scope["fgvc.model"] = chosen.card.name
        service.require_capacity(chosen)
        self.upload = UploadReader(request, service)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.upload.close()

    @asynccontextmanager
    async def admit(self, images: int, timeout: float | None) -> AsyncIterator[ServedModel]:
        """Call it after the upload, so that a slow client holds no queue slot and no old model."""
        service, loop = self._service, asyncio.get_running_loop()
        model = self._model = service.model(self._name)
        service.require_capacity(model, images)
        if self.upload.seconds:
            model.metrics.seconds["upload"].observe(self.upload.seconds)
            self.upload.seconds = 0
        self._client_deadline = loop.time() + (timeout or inf)
        service.admitted_images += images
        self._watcher: asyncio.Task[None] | None = None
        # Most requests are over before then, and are spared a task.
        timer = loop.call_later(_UNWATCHED_SECONDS, self._start_watcher)
        try:
            with model.in_use(images):
                async with asyncio.timeout_at(self._next_deadline()) as self._deadline:
                    yield model
        except TimeoutError:
            if not self._client_deadline:
                raise client_left() from None
            is_clients = self._deadline.when() == self._client_deadline
            seconds = timeout if is_clients else service.limits.timeout
            detail = (
                f"There was no answer within {seconds:g} s, so the work was dropped. Try again."
            )
            raise RequestError(408 if is_clients else 504, "timeout", detail) from None
        finally:
            timer.cancel()
            if self._watcher:
                self._watcher.cancel()
            service.admitted_images -= images

    async def map(self, items: Sequence[T], work: Callable[[T], Awaitable[R]]) -> list[R]:
        """Works on a few items at a time, so that single requests can overtake a long batch.

        Each result renews the server's timeout, though not the client's own.
        """
        results: dict[int, R] = {}
        remaining = enumerate(items)

        async def consume() -> None:
            for index, item in remaining:
                results[index] = await work(item)
                if (
                    not self._deadline.expired()
                    and self._client_deadline > asyncio.get_running_loop().time()
                ):
                    self._deadline.reschedule(self._next_deadline())

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in items[: self._model.concurrency]:
                    tasks.create_task(consume())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [results[index] for index in range(len(items))]

    def _next_deadline(self) -> float:
        return min(
            self._client_deadline, asyncio.get_running_loop().time() + self._service.limits.timeout
        )

    def _start_watcher(self) -> None:
        self._watcher = asyncio.create_task(self._cancel_on_disconnect())

    async def _cancel_on_disconnect(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._client_deadline = 0  # That tells a disconnect from a timeout.
        if not self._deadline.expired():
            self._deadline.reschedule(0)
