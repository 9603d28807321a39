"""The ASGI application."""

from importlib.metadata import version

from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp

from fgvc_serve.errors import Problem, answer_failures
from fgvc_serve.http.access import Guarded
from fgvc_serve.http.operations import add_operations
from fgvc_serve.http.page import add_page
from fgvc_serve.http.request_log import Observed
from fgvc_serve.http.routes import add_image_routes
from fgvc_serve.http.shortcut import Shortcut
from fgvc_serve.http.v2.routes import add_protocol
from fgvc_serve.inference.service import Service
from fgvc_serve.settings import Access

_PROBLEM = Problem.model_json_schema()
_FAILURES = {
    "4XX": "The request is at fault. `detail` says what to change.",
    "5XX": "The server is busy or has failed. After 503 or 504, try again.",
}


def create_app(service: Service, access: Access, send_id: bool = True) -> ASGIApp:
    """`send_id` is off behind a proxy that adds the request's id to the answer itself."""
    # The offline variant serves the scripts of /docs itself, so the page calls no CDN.
    api: FastAPI = FastAPIOffline(
        title="fgvc",
        version=version("fgvc"),
        docs_url=None,
        redoc_url=None,
        servers=[{"url": "."}],
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        responses={
            status: {"description": cause, "content": {"application/json": {"schema": _PROBLEM}}}
            for status, cause in _FAILURES.items()
        },
    )
    answer_failures(api)
    add_image_routes(api, service)
    shortcut = Shortcut(api)
    add_operations(api, service)
    add_protocol(api, service)
    add_page(api, service)
    api.get("/docs", include_in_schema=False)(_docs)
    if access.api_key:
        _describe_key(api)

    app: ASGIApp = Guarded(shortcut, access)
    if access.cors_origins:
        app = CORSMiddleware(
            app,
            allow_origins=access.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-ID"],
        )
    return Observed(app, send_id)


async def _docs() -> Response:
    """Its links are relative, so that it works below a proxy's prefix too."""
    return get_swagger_ui_html(
        title="fgvc",
        openapi_url="openapi.json",
        swagger_js_url="static-offline-docs/swagger-ui-bundle.js",
        swagger_css_url="static-offline-docs/swagger-ui.css",
        swagger_favicon_url="static-offline-docs/favicon.png",
        swagger_ui_parameters={"validatorUrl": None},
    )


def _describe_key(api: FastAPI) -> None:
    """So that /docs asks for it. FastAPI keeps the document that this changes."""
    document = api.openapi()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}]
