"""Checks the API key or, on a server without one, the Host header."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from fgvc_serve.errors import RequestError
from fgvc_serve.http.errors import error_response
from fgvc_serve.settings import Access

# The probes, and pages that hold nothing of a model.
_OPEN = re.compile(
    r"/(healthz|readyz|v2/health/\w+|v2/models/[^/]+(/versions/[^/]+)?/ready"
    r"|docs|openapi\.json|static-offline-docs/.+|page/.+|)"
)
_PORT = re.compile(r":\d+$")


def is_loopback(host: str) -> bool:
    host = host.strip("[]").lower()
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def host_name(authority: str) -> str:
    return _PORT.sub("", authority.lower())


class AccessMiddleware:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            is_open = scope["method"] in ("GET", "HEAD") and _OPEN.fullmatch(scope["path"])
            if not is_open and (error := self._check(Headers(scope=scope), scope["path"])):
                app = error_response(error, scope)
        await app(scope, receive, send)

    def _check(self, headers: Headers, path: str) -> RequestError | None:
        if key := self._access.api_key:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            given = (
                token.strip() if scheme.lower() == "bearer" else "",
                headers.get("x-api-key", ""),
            )
            if any(hmac.compare_digest(k.encode("latin-1"), key.encode()) for k in given):
                return None
            detail = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
            return RequestError(401, "unauthorized", detail)
        # Any site may point its own name at 127.0.0.1, and any page may post there.
        host = host_name(headers.get("host", ""))
        if not (self._access.any_host or host in self._access.hosts or is_loopback(host)):
            return RequestError(
                403,
                "foreign_host",
                "Without an API key, this server accepts only requests to localhost. Start it with "
                "FGVC_API_KEY, or with --allow-host and the name in this request's Host header.",
            )
        if path.endswith("load") and _is_from_another_site(headers):
            return RequestError(403, "foreign_page", "Another site's page may not reload a model.")
        return None


def _is_from_another_site(headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):
        return site.endswith("-site")
    # Browsers send that header only to HTTPS and to loopback.
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
