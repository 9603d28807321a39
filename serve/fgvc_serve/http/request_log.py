"""Each request's id, its line in the log and its count in the metrics."""

import logging
import random
import re
import time
from functools import cache

from prometheus_client import Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fgvc_serve import metrics

logger = logging.getLogger("fgvc_serve.requests")

_ID_HEADER = b"x-request-id"
_PLAIN_ID = re.compile(rb"[\w.:=/+-]{1,128}")
# Not the shared generator, which a library may seed.
_ids = random.Random()


class RequestLogMiddleware:
    """Logs nothing that the client sent, except the method and a well-formed request id."""

    def __init__(self, app: ASGIApp, send_id: bool) -> None:
        self._app, self._send_id = app, send_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status, fault = time.perf_counter(), 499, None
        given = dict(scope["headers"]).get(_ID_HEADER, b"")
        request_id = given if _PLAIN_ID.fullmatch(given) else b"%016x" % _ids.getrandbits(64)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if self._send_id:
                    message["headers"] = [*message["headers"], (_ID_HEADER, request_id)]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:  # It has been answered with 500.
            fault = error
        finally:
            _record(scope, request_id.decode(), status, time.perf_counter() - started, fault)
        return None


def _record(
    scope: Scope, request_id: str, status: int, seconds: float, fault: Exception | None
) -> None:
    route, method = getattr(scope.get("route"), "path", "other"), scope["method"]
    count, durations = _series(route, status)
    count.inc()
    if status < 400:
        durations.observe(seconds)
    if fault or status == 500:
        level = logging.ERROR
    else:
        level = logging.DEBUG if method == "GET" and status < 400 else logging.INFO
    if logger.isEnabledFor(level):
        fields = {
            "request_id": request_id,
            "method": method,
            "route": route,
            "status": status,
            "ms": round(1000 * seconds, 1),
            "model": scope.get("fgvc.model"),
            "code": scope.get("fgvc.code"),
        }
        line = f"{method} {route} {status} in {fields['ms']} ms"
        # Not `logger.log`, which walks the stack to find out who called it.
        caught = (type(fault), fault, fault.__traceback__) if fault else None
        record = logging.LogRecord(logger.name, level, "", 0, line, None, caught)
        record.fields = fields
        logger.handle(record)


@cache
def _series(route: str, status: int) -> tuple[Counter, Histogram]:
    return metrics.REQUESTS.labels(route, status), metrics.REQUEST_SECONDS.labels(route)
