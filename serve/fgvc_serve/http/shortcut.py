"""The routes that take images, reached past FastAPI's middleware and dependency solver.

They read their own queries and bodies, so that machinery would only cost time.
FastAPI still describes them, and answers any other method.
"""

from fastapi import FastAPI, Request
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from fgvc_serve.errors import EXPECTED, refusal


class Shortcut:
    def __init__(self, api: FastAPI) -> None:
        """For the routes that `api` has so far."""
        self._api = api
        self._routes = {
            route.path: route
            for route in api.routes
            if isinstance(route, APIRoute) and route.methods == {"POST"}
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] not in self._routes:
            await self._api(scope, receive, send)
            return
        route = scope["route"] = self._routes[scope["path"]]
        try:
            response = await route.endpoint(Request(scope, receive))
        except Exception as error:
            await refusal(error, scope)(scope, receive, send)
            if not isinstance(error, EXPECTED):
                raise
        else:
            await response(scope, receive, send)
