"""The routes for those who run the server: models, reloading, probes and metrics."""

from contextlib import closing
from typing import Annotated

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from fgvc_serve import metrics
from fgvc_serve.errors import RequestError
from fgvc_serve.http.errors import json_response
from fgvc_serve.http.queries import NO_QUERY, ModelQuery
from fgvc_serve.http.uploads import UploadReader
from fgvc_serve.inference.model import ModelCard
from fgvc_serve.inference.service import Service

# For a route's `openapi_extra`: it needs no key.
OPEN: dict[str, object] = {"security": []}
# What clients send when they have no parameters.
_EMPTY_BODIES = b"", b"{}", b'{"parameters":{}}'


class Models(BaseModel):
    models: list[ModelCard]


class Status(BaseModel):
    status: str


async def refuse_any_body(service: Service, request: Request, advice: str) -> None:
    with closing(UploadReader(request, service)) as upload:
        body = await upload.body(service.limits.max_upload)
    if body.translate(None, b" \t\r\n") not in _EMPTY_BODIES:
        detail = f"This route takes no parameters in its body, so nothing was loaded. {advice}"
        raise RequestError(400, "unknown_field", detail)


async def reload_model(service: Service, name: str) -> None:
    try:
        await service.reload(name)
    except RequestError:
        metrics.RELOADS.labels(name, "failed").inc()
        raise
    metrics.RELOADS.labels(name, "succeeded").inc()


def add_operations(app: FastAPI, service: Service) -> None:
    @app.get("/models", dependencies=NO_QUERY)
    async def models() -> Models:
        """List the loaded models and how they run. The first is the default."""
        return Models(models=[model.card for model in service.models.values()])

    @app.post("/reload", response_model=Models)
    async def reload(request: Request, query: Annotated[ModelQuery, Query()]) -> Response:
        """Reload one model, or all, from disk. If that fails, the old model keeps serving."""
        only, faults = query.model, []
        await refuse_any_body(service, request, "Name a model in the query: /reload?model=NAME.")
        for name in list(service.models) if only is None else [service.model(only).card.name]:
            try:
                await reload_model(service, name)
            except RequestError as error:
                faults.append(error.detail)
        if faults:
            raise RequestError(409, "reload_failed", " ".join(faults))
        return json_response(await models())

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", openapi_extra=OPEN)
    async def healthz() -> Status:
        """Check that the process responds."""
        return Status(status="ok")

    @app.head("/readyz", include_in_schema=False)
    @app.get("/readyz", openapi_extra=OPEN)
    async def readyz() -> Status:
        """Check that every model can run."""
        await service.require_ready()
        return Status(status="ready")

    @app.get("/metrics", response_class=PlainTextResponse, dependencies=NO_QUERY)
    async def prometheus() -> Response:
        """Get the metrics in Prometheus's text format, summed over the workers."""
        return Response(await service.metrics(), media_type=metrics.CONTENT_TYPE)
