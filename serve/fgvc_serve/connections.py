"""uvicorn's HTTP protocol, with the two limits that it lacks before a request reaches us."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# It arrives in reads of up to 256 kB, of which the first may be mostly the last request's.
_LARGEST_HEAD = 512 * 1024


class LimitedProtocol(HttpToolsProtocol):
    """Ends a connection whose request head is huge, or that has started no request for long.

    uvicorn's own timer runs only from an answer to the next byte, so it misses a client that is
    silent from the start, stops within a head, or goes on sending a body that was refused.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_bytes: int | None = None
        self._watch(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _LARGEST_HEAD:
                self.transport.abort()

    def _watch(self, answered: object) -> None:
        self._timer = self.loop.call_later(self.timeout_keep_alive, self._check, answered)

    def _check(self, answered: object) -> None:
        if self.cycle is answered:
            self.transport.abort()
        else:
            self._watch(self.cycle if self.cycle.response_complete else None)
