"""The ASGI application."""

from importlib.metadata import version

from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from fgvc_serve.http.access import AccessMiddleware
from fgvc_serve.http.dispatch import DispatchMiddleware
from fgvc_serve.http.errors import Problem, handle_error
from fgvc_serve.http.operations import add_operations
from fgvc_serve.http.page import add_page
from fgvc_serve.http.request_log import RequestLogMiddleware
from fgvc_serve.http.routes import add_image_routes
from fgvc_serve.http.v2.routes import add_protocol
from fgvc_serve.inference.service import Service
from fgvc_serve.settings import Access

_PROBLEM = Problem.model_json_schema()
_FAILURES = {
    "4XX": "The request is at fault. `detail` says what to change.",
    "5XX": "The server is busy or has failed. After 503 or 504, try again.",
}


def create_app(service: Service, access: Access, send_id: bool = True) -> FastAPI:
    """`send_id` is off behind a proxy that adds the request's id to the answer itself."""
    # The offline variant serves the scripts of /docs itself, so the page calls no CDN.
    app: FastAPI = FastAPIOffline(
        title="fgvc",
        version=version("fgvc"),
        docs_url=None,
        redoc_url=None,
        servers=[{"url": "."}],
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={HTTPException: handle_error},
        responses={
            status: {"description": cause, "content": {"application/json": {"schema": _PROBLEM}}}
            for status, cause in _FAILURES.items()
        },
    )
    add_image_routes(app, service)
    add_operations(app, service)
    add_protocol(app, service)
    add_page(app, service)
    app.get("/docs", include_in_schema=False)(_docs)
    if access.api_key:
        _describe_key(app)

    # The last one added is the outermost.
    app.add_middleware(DispatchMiddleware, app.routes)
    app.add_middleware(AccessMiddleware, access)
    if access.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-ID"],
        )
    app.add_middleware(RequestLogMiddleware, send_id)
    return app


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


def _describe_key(app: FastAPI) -> None:
    """Makes /docs ask for the API key. FastAPI caches the document that this changes."""
    document = app.openapi()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}]
