"""The ASGI application."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp

from fgvc_serve.access import Guarded
from fgvc_serve.observation import Observed
from fgvc_serve.operations import add_operations
from fgvc_serve.problems import Problem, answer_failures
from fgvc_serve.protocol.routes import add_protocol
from fgvc_serve.routes import add_image_routes
from fgvc_serve.service import Service
from fgvc_serve.settings import Access
from fgvc_serve.shortcut import Shortcut
from fgvc_serve.web import add_page

_PROBLEM = Problem.model_json_schema()


def create_app(service: Service, access: Access, send_id: bool = True) -> ASGIApp:
    """`send_id` is off behind a proxy that adds the request's id to the answer itself."""
    # The offline variant serves the scripts of /docs itself, so the page calls no CDN.
    api: FastAPI = FastAPIOffline(
        title="fgvc",
        version=version("fgvc"),
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        responses={
            status: {"description": cause, "content": {"application/json": {"schema": _PROBLEM}}}
            for status, cause in (("4XX", "The request is at fault"), ("5XX", "The server is"))
        },
    )
    answer_failures(api)
    add_image_routes(api, service)
    shortcut = Shortcut(api)
    add_operations(api, service)
    add_protocol(api, service)
    add_page(api, service)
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


def _describe_key(api: FastAPI) -> None:
    """So that /docs asks for it. FastAPI keeps the document that this changes."""
    document = api.openapi()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}]
