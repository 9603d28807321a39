"""The routes that take images."""

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, Field

from fgvc.answers import Answer
from fgvc.classifier import no_pair_graph
from fgvc.errors import FgvcError
from fgvc_serve.errors import Problem, RequestError, as_request_error, json_response
from fgvc_serve.http.admission import Visit
from fgvc_serve.http.queries import FILE, ClassifyQuery, TimedQuery, described
from fgvc_serve.http.uploads import Upload
from fgvc_serve.inference.model import ServedModel
from fgvc_serve.inference.service import Service


class BatchResults(BaseModel):
    results: list[Answer | Problem]


class PairResults(BaseModel):
    results: list[Answer]


class Embedding(BaseModel):
    model: str
    version: str
    variant: str
    embedding: list[float] = Field(
        description="Of unit length. Compare within one version and variant."
    )


def add_image_routes(app: FastAPI, service: Service) -> None:
    @app.post(
        "/classify",
        response_model=Answer,
        openapi_extra=described(ClassifyQuery, raw=True, file=FILE),
    )
    async def classify(request: Request) -> Response:
        """Classify one image: the form field `file`, or the raw body under any other type."""
        query = ClassifyQuery.of(request)
        with Visit(service, request, query.model) as visit:
            content = await visit.upload.one()
            async with visit.admitted(1, query.timeout) as model:
                return json_response(await model.classify(content, query.top_k, query.explain))

    @app.post(
        "/classify/batch",
        response_model=BatchResults,
        openapi_extra=described(ClassifyQuery, file={"type": "array", "items": FILE}),
    )
    async def classify_batch(request: Request) -> Response:
        """Classify repeated `file` fields. Each result, in order, is an answer or its own error."""
        query = ClassifyQuery.of(request)

        async def result(upload: Upload) -> Answer | Problem:
            if isinstance(upload, RequestError):
                return upload.problem
            try:
                return await model.classify(upload, query.top_k, query.explain)
            except (FgvcError, RequestError, MemoryError) as error:
                return as_request_error(error).problem

        with Visit(service, request, query.model) as visit:
            files = await visit.upload.many()
            async with visit.admitted(len(files), query.timeout) as model:
                return json_response(BatchResults(results=await visit.each(files, result)))

    @app.post(
        "/classify/pair",
        response_model=PairResults,
        openapi_extra=described(ClassifyQuery, file=FILE, partner=FILE),
    )
    async def classify_pair(request: Request) -> Response:
        """Classify two images, each in the light of the other. For models with a paired graph."""
        query = ClassifyQuery.of(request)
        with Visit(service, request, query.model) as visit:
            _require_pairs(service.model(query.model))
            pair = await visit.upload.fields("file", "partner")
            async with visit.admitted(1, query.timeout) as model:
                _require_pairs(model)  # It may have been reloaded meanwhile.
                answers = await model.classify_pair(pair, query.top_k, query.explain)
        return json_response(PairResults(results=answers))

    @app.post(
        "/embed", response_model=Embedding, openapi_extra=described(TimedQuery, raw=True, file=FILE)
    )
    async def embed(request: Request) -> Response:
        """One image as a vector. The dot product of two says how alike the model finds them."""
        query = TimedQuery.of(request)
        with Visit(service, request, query.model) as visit:
            content = await visit.upload.one()
            async with visit.admitted(1, query.timeout) as model:
                vector = (await model.read(content, model.route.full_only)).embedding.tolist()
        card = model.card
        return json_response(
            Embedding(model=card.name, version=card.version, variant=card.variant, embedding=vector)
        )


def _require_pairs(model: ServedModel) -> None:
    if not model.card.pairs:
        raise RequestError(400, "no_pair_graph", no_pair_graph(model.card.name, model.card.method))
