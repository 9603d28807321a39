"""The query strings, and how they and the uploads are described to OpenAPI.

The routes read both past FastAPI: uploads as a stream, and each distinct query only once.
"""

from functools import lru_cache
from typing import Any, Self, TypeVar, cast
from urllib.parse import parse_qsl

from fastapi import Depends, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.json_schema import SkipJsonSchema

from fgvc.answers import DEFAULT_TOP_K
from fgvc.errors import invalid_fields
from fgvc_serve.errors import RequestError

FILE = {"type": "string", "format": "binary"}
_LONGEST_QUERY = 2048


class Query(BaseModel):
    """That of a route with no options."""

    model_config = ConfigDict(frozen=True)

    @classmethod
    def of(cls, request: Request) -> Self:
        if len(query := request.scope["query_string"]) > _LONGEST_QUERY:
            raise RequestError(414, "bad_query", "The query is too long. Send images in the body.")
        return cast(Self, _parse(cls, query))


class ModelQuery(Query):
    model: str | SkipJsonSchema[None] = Field(None, description="A name in /models")


class TimedQuery(ModelQuery):
    timeout: float | SkipJsonSchema[None] = Field(
        None, gt=0, description="Seconds after the upload, past which the answer is of no use"
    )


class ClassifyQuery(TimedQuery):
    top_k: int = Field(DEFAULT_TOP_K, ge=1, description="How many classes to return")
    explain: bool = Field(False, description="Add the top class's heat map")


Q = TypeVar("Q", bound=Query)


@lru_cache(maxsize=64)
def _parse(kind: type[Q], query: bytes) -> Q:
    options: dict[str, str] = {}
    for name, value in parse_qsl(query.decode("latin-1"), keep_blank_values=True):
        if name not in kind.model_fields:
            known = ", ".join(kind.model_fields) or "no options"
            detail = f"The query has {name[:40]!r}, but this route takes {known}."
            raise RequestError(422, "bad_query", detail)
        if options.setdefault(name, value) != value:
            raise RequestError(422, "bad_query", f"The query has two values for {name}. Give one.")
    try:
        return kind.model_validate(options)
    except ValidationError as error:
        detail = f"The query is invalid. {invalid_fields(error)}."
        raise RequestError(422, "bad_query", detail) from error


async def _refuse_any_query(request: Request) -> None:
    Query.of(request)


# For a route's `dependencies`.
NO_QUERY = [Depends(_refuse_any_query)]


def described(query: type[ModelQuery], raw: bool = False, **fields: Any) -> dict[str, Any]:
    """A route's `openapi_extra`: its query, its form's `fields`, and any raw body."""
    parameters = [
        {
            "name": name,
            "in": "query",
            "description": schema.pop("description"),
            "schema": {key: value for key, value in schema.items() if value is not None},
        }
        for name, schema in query.model_json_schema()["properties"].items()
    ]
    if not fields:
        return {"parameters": parameters}
    form = {"type": "object", "properties": fields, "required": list(fields)}
    content: dict[str, Any] = {"multipart/form-data": {"schema": form}}
    if raw:
        content["application/octet-stream"] = {"schema": FILE}
    return {"parameters": parameters, "requestBody": {"required": True, "content": content}}
