"""The routes' query strings. Unlike FastAPI, the parser refuses an option with two values."""

from functools import lru_cache
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import Depends, Request
from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError
from pydantic.json_schema import SkipJsonSchema

from fgvc.answers import DEFAULT_TOP_K
from fgvc.errors import ImageError, invalid_fields
from fgvc.images.framing import Box
from fgvc_serve.errors import RequestError

_MAX_QUERY_BYTES = 2048


def _box(text: str) -> Box:
    try:
        return Box.checked(text)
    except ImageError as error:
        raise ValueError(error.message.rstrip(".")) from error


class EmptyQuery(BaseModel):
    model_config = ConfigDict(frozen=True)


class ModelQuery(EmptyQuery):
    model: str | SkipJsonSchema[None] = Field(None, description="A name in /models")


class TimedQuery(ModelQuery):
    timeout: float | SkipJsonSchema[None] = Field(
        None, gt=0, description="Give up with status 408 this many seconds after the upload"
    )


class BoxQuery(TimedQuery):
    box: Annotated[Box | None, PlainValidator(_box, json_schema_input_type=str)] = Field(
        None,
        description="x1,y1,x2,y2 in pixels of the upright photo. Only that part is looked at.",
    )


class PairQuery(TimedQuery):
    top_k: int = Field(DEFAULT_TOP_K, ge=1, description="How many classes to return")
    explain: bool = Field(False, description="Add the top class's heat map")


class ClassifyQuery(PairQuery, BoxQuery):
    pass


@lru_cache(maxsize=64)
def parse_query(kind: type[EmptyQuery], query: bytes) -> EmptyQuery:
    if len(query) > _MAX_QUERY_BYTES:
        raise RequestError(414, "bad_query", "The query is too long. Send images in the body.")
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


async def refuse_any_query(request: Request) -> None:
    parse_query(EmptyQuery, request.scope["query_string"])


# For a route's `dependencies`.
NO_QUERY = [Depends(refuse_any_query)]
