"""Every failure as `{"detail": ..., "code": ...}` with its HTTP status."""

from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fgvc.errors import FgvcError, ImageError

_IMAGE_STATUS = {"not_an_image": 415, "too_many_pixels": 413}


class Problem(BaseModel):
    detail: str = Field(description="The cause, for people")
    code: str = Field(description="A stable word, for programs")


class RequestError(Exception):
    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status
        self.problem = Problem(detail=detail, code=code)


def as_request_error(error: BaseException) -> RequestError:
    match error:
        case RequestError():
            return error
        case ImageError():
            return RequestError(_IMAGE_STATUS.get(error.code, 400), error.code, str(error))
        case RequestValidationError():
            faults = "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
            return RequestError(422, "bad_query", f"The query is invalid. {faults}.")
        case HTTPException():
            code = HTTPStatus(error.status_code).name.lower()
            return RequestError(error.status_code, code, f"{error.detail}. /docs lists the routes.")
        case ClientDisconnect():
            return RequestError(400, "incomplete_upload", "The upload was broken off.")
        case FgvcError():
            return RequestError(500, "model_failed", str(error))
    return RequestError(500, "internal_error", "The server failed. Its log has the cause.")


def json_response(body: BaseModel, status: int = 200) -> Response:
    return Response(body.model_dump_json(), status, media_type="application/json")


def answer_failures(app: FastAPI) -> None:
    async def handle(_: Request, error: Exception) -> Response:
        failure = as_request_error(error)
        response = json_response(failure.problem, failure.status)
        if failure.status == 503:
            response.headers["Retry-After"] = "1"
        if isinstance(error, HTTPException):
            response.headers.update(error.headers or {})
        return response

    # Starlette answers through the handler for `Exception` too, but still logs the traceback.
    expected = RequestError, FgvcError, RequestValidationError, HTTPException, ClientDisconnect
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, handle)
