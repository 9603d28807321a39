"""The protocol's JSON objects."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from fgvc_serve.errors import RequestError

HEADER_LENGTH = "Inference-Header-Content-Length"


class _Strict(BaseModel):
    """A key that would have no effect is refused."""

    model_config = ConfigDict(extra="forbid")


class InputParameters(_Strict):
    binary_data_size: NonNegativeInt | None = None


class Input(_Strict):
    name: str
    shape: list[NonNegativeInt] = Field(max_length=8)
    datatype: str
    parameters: InputParameters | None = None
    data: list[Any] | None = None


class OutputParameters(_Strict):
    binary_data: bool | None = None
    classification: NonNegativeInt = 0


class RequestedOutput(_Strict):
    name: str
    parameters: OutputParameters | None = None


class RequestParameters(_Strict):
    binary_data_output: bool = False
    timeout: NonNegativeInt = Field(0, le=10**12, description="In microseconds, as for Triton")


class InferenceRequest(_Strict):
    model_name: str | None = None  # KServe's client repeats the path's.
    id: str | None = Field(None, max_length=1024)
    parameters: RequestParameters | None = None
    inputs: list[Input] = Field(max_length=16)
    outputs: list[RequestedOutput] | None = Field(None, max_length=16)


class Tensor(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class Output(Tensor):
    parameters: InputParameters | None = None
    data: list[Any] | None = None


class InferenceResponse(BaseModel):
    model_name: str
    model_version: str
    id: str
    parameters: dict[str, str]
    outputs: list[Output]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[Tensor]
    outputs: list[Tensor]


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


def invalid(detail: str) -> RequestError:
    return RequestError(400, "bad_inference_request", detail)
