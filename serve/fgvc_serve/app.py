"""The routes."""

from importlib.metadata import version
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel

from fgvc.answers import DEFAULT_TOP_K, Answer
from fgvc.classifier import no_pair_graph
from fgvc.manifest import PAIR_GRAPH
from fgvc_serve import uploads
from fgvc_serve.models import ModelCard
from fgvc_serve.problems import Problem, RequestError, answer_failures, json_response
from fgvc_serve.service import Service

TopK = Annotated[int, Query(ge=1, description="How many classes to return")]
ModelName = Annotated[str | None, Query(description="By default, the first that is served")]

_FILE = {"type": "string", "format": "binary"}


class BatchResults(BaseModel):
    results: list[Answer | Problem]


class PairResults(BaseModel):
    results: list[Answer]


class Models(BaseModel):
    models: list[ModelCard]


class Status(BaseModel):
    status: str


def create_app(service: Service) -> FastAPI:
    # The offline variant serves the scripts of /docs itself, so the page calls no CDN.
    app: FastAPI = FastAPIOffline(
        title="fgvc",
        version=version("fgvc"),
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        responses={"4XX": {"model": Problem}, "5XX": {"model": Problem}},
    )
    answer_failures(app)

    @app.post("/classify", response_model=Answer, openapi_extra=_body(raw=True, file=_FILE))
    async def classify(
        request: Request, top_k: TopK = DEFAULT_TOP_K, model: ModelName = None
    ) -> Response:
        """Classify one image: the form field `file`, or the raw body under any other type."""
        served = service.model(model)
        service.require_room()
        content = await uploads.read_one(request, service.limits)
        return json_response(await service.classify(served, content, top_k))

    @app.post(
        "/classify/batch",
        response_model=BatchResults,
        openapi_extra=_body(file={"type": "array", "items": _FILE}),
    )
    async def classify_batch(
        request: Request, top_k: TopK = DEFAULT_TOP_K, model: ModelName = None
    ) -> Response:
        """Classify repeated `file` fields. Each result, in order, is an answer or its own error."""
        served = service.model(model)
        service.require_room()
        files = await uploads.read_many(request, service.limits)
        return json_response(
            BatchResults(results=await service.classify_each(served, files, top_k))
        )

    @app.post(
        "/classify/pair", response_model=PairResults, openapi_extra=_body(file=_FILE, partner=_FILE)
    )
    async def classify_pair(
        request: Request, top_k: TopK = DEFAULT_TOP_K, model: ModelName = None
    ) -> Response:
        """Classify two images, each in the light of the other. For models with a paired graph."""
        served = service.model(model)
        if PAIR_GRAPH not in served.graphs:
            detail = no_pair_graph(served.card.name, served.card.method)
            raise RequestError(400, "no_pair_graph", detail)
        service.require_room()
        pair = await uploads.read_fields(request, service.limits, "file", "partner")
        return json_response(PairResults(results=await service.classify_pair(served, pair, top_k)))

    @app.get("/models")
    async def models() -> Models:
        """What is loaded, and how it runs. The first is the default."""
        return Models(models=[model.card for model in service.models.values()])

    @app.get("/healthz")
    async def healthz() -> Status:
        """The process answers."""
        return Status(status="ok")

    @app.get("/readyz")
    async def readyz() -> Status:
        """Every model can run."""
        for name, model in service.models.items():
            if not await model.is_ready():
                raise RequestError(503, "not_ready", f"The model '{name}' fails. See the log.")
        return Status(status="ready")

    return app


def _body(raw: bool = False, **fields: dict[str, Any]) -> dict[str, Any]:
    """Describes uploads to OpenAPI, since the routes read them as a stream, past FastAPI."""
    form = {"type": "object", "properties": fields, "required": list(fields)}
    content: dict[str, Any] = {"multipart/form-data": {"schema": form}}
    if raw:
        content["application/octet-stream"] = {"schema": _FILE}
    return {"requestBody": {"required": True, "content": content}}
