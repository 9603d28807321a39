"""Turns every exception into a response of the form `{"detail": ..., "code": ...}`."""

import traceback
from http import HTTPStatus

from fastapi import Request, Response
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from fgvc.errors import FgvcError, ImageError
from fgvc_serve.errors import RequestError, overloaded

_IMAGE_STATUS = {"not_an_image": 415, "too_many_pixels": 413}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "1"},
}
# These are answered without a traceback in the log.
EXPECTED_ERRORS = RequestError, FgvcError, HTTPException, ClientDisconnect, MemoryError


class Problem(BaseModel):
    detail: str = Field(description="The cause, for people")
    code: str = Field(description="A stable word, for programs")

    @classmethod
    def of(cls, error: RequestError) -> "Problem":
        return cls(detail=error.detail, code=error.code)


class ProtocolProblem(Problem):
    error: str = Field(description="`detail` again, under the Open Inference Protocol's name")


def client_left() -> RequestError:
    """Only the log and the metrics see this. The number is nginx's."""
    return RequestError(499, "client_left", "The client closed the connection.")


def as_request_error(error: BaseException) -> RequestError:
    _release_frames(error)
    match error:
        case RequestError():
            return error
        case ImageError():
            return RequestError(_IMAGE_STATUS.get(error.code, 400), error.code, str(error))
        case HTTPException():
            code = HTTPStatus(error.status_code).name.lower()
            return RequestError(error.status_code, code, f"{error.detail}. /docs lists the routes.")
        case ClientDisconnect():
            return client_left()
        case MemoryError():
            return overloaded("The server is out of memory.")
        case FgvcError():
            return RequestError(500, "model_failed", str(error))
    return RequestError(500, "internal_error", "The server failed. Its log has the cause.")


def json_response(body: BaseModel, status: int = 200) -> Response:
    return Response(body.model_dump_json(), status, media_type="application/json")


def error_response(error: BaseException, scope: Scope) -> Response:
    failure = as_request_error(error)
    problem = Problem.of(failure)
    scope["fgvc.code"] = problem.code
    if scope["path"].startswith("/v2"):
        problem = ProtocolProblem(**problem.model_dump(), error=problem.detail)
    response = json_response(problem, failure.status)
    response.headers.update(_HEADERS.get(failure.status, {}))
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


async def handle_error(request: Request, error: Exception) -> Response:
    return error_response(error, request.scope)


def _release_frames(error: BaseException | None) -> None:
    """Frames hold the upload and its pixels, in cycles that may not be collected for a while."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
