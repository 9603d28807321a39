"""uvicorn's HTTP protocol, extended to decline upgrades and to close idle connections."""

import asyncio

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# It arrives in reads of up to 256 kB, of which the first may be mostly the last request's.
_MAX_HEAD_BYTES = 512 * 1024


class _Parser(HttpRequestParser):
    """Where a request asks for an upgrade it stops after the head, and keeps what follows."""

    unread: bytes | None = None

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own

    def feed_data(self, data: bytes) -> None:  # type: ignore[override]
        try:
            super().feed_data(data)
        except HttpParserUpgrade as upgrade:
            if self.get_method() == b"CONNECT":
                raise
            self.unread = data[upgrade.args[0] :]


class NoUpgradeProtocol(HttpToolsProtocol):
    """Answers a request for an upgrade in HTTP/1.1, by reading it again without that header.

    `curl --http2` and Java's client ask for one. uvicorn alone would drop their bodies.
    """

    parser: _Parser

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.parser, self._declined = _Parser(self), False

    def on_headers_complete(self) -> None:
        self._declined = self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"
        if not self._declined:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._declined:
            super().on_message_complete()

    def data_received(self, data: bytes) -> None:  # type: ignore[override]
        super().data_received(data)
        while (old := self.parser) and old.unread is not None:
            start = b"%s %s HTTP/%s" % (old.get_method(), self.url, old.get_http_version().encode())
            headers = (b"%s: %s" % header for header in self.headers if header[0] != b"upgrade")
            self.parser = _Parser(self)
            super().data_received(b"\r\n".join([start, *headers, b"", old.unread]))


class LimitedProtocol(NoUpgradeProtocol):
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

    def data_received(self, data: bytes) -> None:  # type: ignore[override]
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.transport.abort()

    def _watch(self, answered: object) -> None:
        self._timer = self.loop.call_later(self.timeout_keep_alive, self._check, answered)

    def _check(self, answered: object) -> None:
        if self.cycle is answered:
            self.transport.abort()
        else:
            self._watch(self.cycle if self.cycle.response_complete else None)
