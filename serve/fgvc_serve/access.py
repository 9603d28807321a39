"""Who may use the server: the API key, and what other sites' pages may do from a browser."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from fgvc_serve.problems import RequestError, refusal
from fgvc_serve.settings import Access

# The probes, and pages that hold nothing of a model.
_OPEN = re.compile(
    r"/(healthz|readyz|v2/health/\w+|v2/models/[^/]+(/versions/[^/]+)?/ready"
    r"|docs|openapi\.json|static-offline-docs/.+|page/.+|)"
)


def is_loopback(host: str) -> bool:
    host = host.strip("[]").lower()
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class Guarded:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            is_open = scope["method"] in ("GET", "HEAD") and _OPEN.fullmatch(scope["path"])
            if not is_open and (error := self._objection(Headers(scope=scope), scope["path"])):
                app = refusal(error, scope)
        await app(scope, receive, send)

    def _objection(self, headers: Headers, path: str) -> RequestError | None:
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
        if not headers.get("user-agent", "").startswith("Mozilla/"):
            return None
        # Any site may point its own name at 127.0.0.1, and any page may post there.
        host = re.sub(r":\d+$", "", headers.get("host", ""))
        if not self._access.any_host and not is_loopback(host):
            return RequestError(
                403,
                "foreign_host",
                "Without an API key, a browser may use this server only as localhost. Start it "
                "with FGVC_API_KEY, or with --allow-unauthenticated.",
            )
        if path.endswith("load") and headers.get("sec-fetch-site", "").endswith("-site"):
            return RequestError(403, "foreign_page", "Another site's page may not reload a model.")
        return None
