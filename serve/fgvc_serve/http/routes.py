"""The routes that take images."""

from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from pydantic import BaseModel, Field

from fgvc.answers import Answer
from fgvc.classifier import no_pair_graph
from fgvc.errors import FgvcError
from fgvc_serve.errors import RequestError
from fgvc_serve.http.admission import RequestContext
from fgvc_serve.http.errors import Problem, as_request_error, json_response
from fgvc_serve.http.queries import BoxQuery, ClassifyQuery, PairQuery
from fgvc_serve.http.uploads import Upload
from fgvc_serve.inference.model import ServedModel
from fgvc_serve.inference.service import Service

_FILE = {"type": "string", "format": "binary"}


class BatchResults(BaseModel):
    results: list[Answer | Problem]


class PairResults(BaseModel):
    results: list[Answer]


class Embedding(BaseModel):
    model: str
    version: str
    variant: str
    embedding: list[float] = Field(
        description="It has unit length. Compare only embeddings of the same version and variant."
    )


def add_image_routes(app: FastAPI, service: Service) -> None:
    @app.post("/classify", response_model=Answer, openapi_extra=_form_body(raw=True, file=_FILE))
    async def classify(request: Request, query: Annotated[ClassifyQuery, Query()]) -> Response:
        """Classify one image: the form field `file`, or the whole body if it is not a form."""
        with RequestContext(service, request, query.model) as context:
            content = await context.upload.one()
            async with context.admit(1, query.timeout) as model:
                found = await model.classify(content, query.top_k, query.explain, query.box)
                return json_response(found)

    @app.post(
        "/classify/batch",
        response_model=BatchResults,
        openapi_extra=_form_body(file={"type": "array", "items": _FILE}),
    )
    async def classify_batch(
        request: Request, query: Annotated[ClassifyQuery, Query()]
    ) -> Response:
        """Classify repeated `file` fields. Each result, in order, is an answer or its own error."""

        async def result(upload: Upload) -> Answer | Problem:
            if isinstance(upload, RequestError):
                return Problem.of(upload)
            try:
                return await model.classify(upload, query.top_k, query.explain, query.box)
            except (FgvcError, RequestError, MemoryError) as error:
                return Problem.of(as_request_error(error))

        with RequestContext(service, request, query.model) as context:
            files = await context.upload.many()
            async with context.admit(len(files), query.timeout) as model:
                return json_response(BatchResults(results=await context.map(files, result)))

    @app.post(
        "/classify/pair",
        response_model=PairResults,
        openapi_extra=_form_body(file=_FILE, partner=_FILE),
    )
    async def classify_pair(request: Request, query: Annotated[PairQuery, Query()]) -> Response:
        """Classify two images by comparing them with each other. It needs a PCI model."""
        with RequestContext(service, request, query.model) as context:
            _require_pairs(service.model(query.model))
            pair = await context.upload.fields("file", "partner")
            async with context.admit(1, query.timeout) as model:
                _require_pairs(model)  # It may have been reloaded meanwhile.
                answers = await model.classify_pair(pair, query.top_k, query.explain)
        return json_response(PairResults(results=answers))

    @app.post("/embed", response_model=Embedding, openapi_extra=_form_body(raw=True, file=_FILE))
    async def embed(request: Request, query: Annotated[BoxQuery, Query()]) -> Response:
        """Embed one image. The dot product of two embeddings measures their similarity."""
        with RequestContext(service, request, query.model) as context:
            content = await context.upload.one()
            async with context.admit(1, query.timeout) as model:
                vector = (
                    await model.run(content, model.route.full_only, query.box)
                ).embedding.tolist()
        card = model.card
        return json_response(
            Embedding(model=card.name, version=card.version, variant=card.variant, embedding=vector)
        )


def _form_body(raw: bool = False, **fields: Any) -> dict[str, Any]:
    """Describes an upload for OpenAPI. As an `UploadFile`, FastAPI would spool it to disk."""
    form = {"type": "object", "properties": fields, "required": list(fields)}
    content: dict[str, Any] = {"multipart/form-data": {"schema": form}}
    if raw:
        content["application/octet-stream"] = {"schema": _FILE}
    return {"requestBody": {"required": True, "content": content}}


def _require_pairs(model: ServedModel) -> None:
    if not model.card.pairs:
        raise RequestError(400, "no_pair_graph", no_pair_graph(model.card.name, model.card.method))
