"""The query strings, and how they and the uploads are described to OpenAPI.

The routes read both past FastAPI: uploads as a stream, and each distinct query only once.
"""

from functools import lru_cache
from typing import Any, Self, TypeVar, cast
from urllib.parse import parse_qsl

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.json_schema import SkipJsonSchema

from fgvc.answers import DEFAULT_TOP_K
from fgvc.errors import invalid_fields
from fgvc_serve.problems import RequestError

FILE = {"type": "string", "format": "binary"}
_LONGEST_QUERY = 2048


class ModelQuery(BaseModel):
    model_config = ConfigDict(frozen=True)

    model: str | SkipJsonSchema[None] = Field(None, description="A name in /models")

    @classmethod
    def of(cls, request: Request) -> Self:
        if len(query := request.scope["query_string"]) > _LONGEST_QUERY:
            raise RequestError(414, "bad_query", "The query is too long. Send images in the body.")
        return cast(Self, _parse(cls, query))


class TimedQuery(ModelQuery):
    timeout: float | SkipJsonSchema[None] = Field(
        None, gt=0, description="Seconds after the upload, past which the answer is of no use"
    )


class ClassifyQuery(TimedQuery):
    top_k: int = Field(DEFAULT_TOP_K, ge=1, description="How many classes to return")
    explain: bool = Field(False, description="Add the top class's heat map")


Q = TypeVar("Q", bound=ModelQuery)


@lru_cache(maxsize=64)
def _parse(kind: type[Q], query: bytes) -> Q:
    try:
        return kind.model_validate(dict(parse_qsl(query.decode("latin-1"), keep_blank_values=True)))
    except ValidationError as error:
        detail = f"The query is invalid. {invalid_fields(error)}."
        raise RequestError(422, "bad_query", detail) from error


def described(query: type[ModelQuery], raw: bool = False, **fields: Any) -> dict[str, Any]:
    """A route's `openapi_extra`: its query, its form's `fields`, and any raw body."""
    parameters = [
        {"name": name, "in": "query", "schema": {k: v for k, v in schema.items() if v is not None}}
        for name, schema in query.model_json_schema()["properties"].items()
    ]
    if not fields:
        return {"parameters": parameters}
    form = {"type": "object", "properties": fields, "required": list(fields)}
    content: dict[str, Any] = {"multipart/form-data": {"schema": form}}
    if raw:
        content["application/octet-stream"] = {"schema": FILE}
    return {"parameters": parameters, "requestBody": {"required": True, "content": content}}
