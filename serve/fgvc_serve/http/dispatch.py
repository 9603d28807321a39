"""The innermost middleware, which calls a request's route and answers any exception."""

from collections.abc import Sequence
from typing import get_type_hints

from fastapi import Request
from fastapi.routing import APIRoute
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from fgvc_serve.http.errors import EXPECTED_ERRORS, error_response
from fgvc_serve.http.queries import parse_query


class DispatchMiddleware:
    """Calls the POST routes that have a `query` model itself, and leaves the others to FastAPI.

    FastAPI's router and dependency solver would add 10 to 20 % to the server's time for a small
    photo. Such a route takes only `request` and `query`, and returns a `Response`. One that has
    dependencies is left to FastAPI, so that they run.

    FastAPI answers unexpected errors outside all middleware, where the response would get no
    request id and no CORS headers. So they are answered here, and raised again for the log.
    """

    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._direct = {
            route.path: (route, kind)
            for route in routes
            if isinstance(route, APIRoute)
            and route.methods == {"POST"}
            and not route.dependant.dependencies
            and (kind := get_type_hints(route.endpoint).get("query"))
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        app = self._app
        try:
            if scope["method"] == "POST" and scope["path"] in self._direct:
                route, kind = self._direct[scope["path"]]
                scope["route"] = route
                query = parse_query(kind, scope["query_string"])
                app = await route.endpoint(Request(scope, receive), query)
            await app(scope, receive, send)
        except Exception as error:
            await error_response(error, scope)(scope, receive, send)
            if not isinstance(error, EXPECTED_ERRORS):
                raise
        return None
