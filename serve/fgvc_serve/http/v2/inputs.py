"""From an inference request's body to its images."""

import json
import struct
from base64 import b64decode
from collections.abc import Iterator
from math import prod

import numpy as np
from pydantic import ValidationError

from fgvc.errors import ImageError, invalid_fields
from fgvc.images import Guard
from fgvc.images.colour import Pixels
from fgvc.images.formats import require_image
from fgvc_serve.errors import RequestError
from fgvc_serve.http.uploads import too_large, too_many_files
from fgvc_serve.http.v2.messages import (
    HEADER_LENGTH,
    InferenceRequest,
    Input,
    RequestParameters,
    invalid,
)
from fgvc_serve.settings import Limits

INPUT = "image"
# As Python objects, each takes up to a hundred bytes.
MAX_JSON_VALUES = 8_000_000
_LENGTH = struct.Struct("<I")

Images = list[bytes] | list[Pixels]


def json_length(body: bytes, header: str | None) -> int:
    if header is None:
        return len(body)
    if not (header.isdecimal() and len(header) < 12 and int(header) <= len(body)):
        raise invalid(f"{HEADER_LENGTH} must be the length of the JSON at the body's start.")
    return int(header)


def parse_raw(
    body: bytes, size: int, limits: Limits, guard: Guard | None
) -> tuple[InferenceRequest, Images]:
    """Triton's request with no JSON: one image, whose outputs all come back as binary data."""
    if len(body) > limits.max_upload:
        raise too_large(limits.max_upload)
    request = InferenceRequest(inputs=[], parameters=RequestParameters(binary_data_output=True))
    try:
        require_image(body)  # A file may have the length of the pixels by chance.
    except ImageError as error:
        if len(body) == size * size * 3:
            return request, [np.frombuffer(body, np.uint8).reshape(size, size, 3)]
        if error.code == "not_an_image":
            raise invalid(
                f"With {HEADER_LENGTH}: 0, the body must be one image's file, or its "
                f"{size * size * 3} UINT8 pixel values [{size},{size},3]. {error}"
            ) from error
        raise
    return request, [body]


def parse(
    body: bytes, length: int, limits: Limits, guard: Guard | None
) -> tuple[InferenceRequest, Images]:
    """Encoded images or arrays [H,W,3], from `length` bytes of JSON and any binary data after."""
    values = sum(body.count(mark, 0, length) for mark in b",[{")
    if values > MAX_JSON_VALUES:
        raise RequestError(
            413,
            "too_large",
            f"The JSON has more than {MAX_JSON_VALUES:,} values. Send the tensor as binary data.",
        )
    if guard:
        guard(0, 100 * values + 8 * length + len(body))
    try:
        request = InferenceRequest.model_validate(json.loads(body[:length]))
        (request.id or "").encode()  # JSON may hold half a character, which cannot be sent back.
    except ValidationError as error:
        raise invalid(f"The request is invalid. {invalid_fields(error)}.") from error
    except (ValueError, RecursionError) as error:
        raise invalid(
            f"The body's first {length} bytes are not JSON. {HEADER_LENGTH} must give the length "
            "of any JSON that binary data follows, or 0 if the body is one image alone."
        ) from error
    if [tensor.name for tensor in request.inputs] != [INPUT]:
        raise invalid(f"The model has one input, '{INPUT}'.")
    (tensor,), binary = request.inputs, memoryview(body)[length:]
    declared = tensor.parameters.binary_data_size if tensor.parameters else None
    if (declared or 0) != len(binary) or (declared is None) == (tensor.data is None):
        raise invalid(
            f"The input needs either `data` or a `binary_data_size`, which must be the number of "
            f"bytes after the JSON: {len(binary)}."
        )
    if not tensor.shape or not tensor.shape[0]:
        raise invalid("The input's shape must begin with the number of images, at least 1.")
    if tensor.shape[0] > limits.max_files:
        raise too_many_files(limits)
    if tensor.datatype not in ("UINT8", "BYTES"):
        raise invalid("The input must be UINT8 pixels, or BYTES that hold encoded images.")
    images = _pixels(tensor, binary) if tensor.datatype == "UINT8" else _files(tensor, binary)
    if any(len(image) > limits.max_upload for image in images):
        raise too_large(limits.max_upload)
    tensor.data = None
    return request, images


def _pixels(tensor: Input, binary: memoryview) -> list[Pixels]:
    values = np.frombuffer(binary, np.uint8)
    if tensor.data is not None:
        # Not as NumPy would choose: one long text among the values would set the size of them all.
        given = np.array(tensor.data, dtype=object).ravel().tolist()
        try:
            values = np.frombuffer(bytes(given), np.uint8)
        except (TypeError, ValueError) as error:
            raise invalid("UINT8 data must be whole numbers from 0 to 255.") from error
    if len(tensor.shape) != 4 or not values.size or values.size != prod(tensor.shape):
        raise invalid(f"The input's shape must be [N,S,S,3], and fit its {values.size} values.")
    return list(values.reshape(tensor.shape))


def _files(tensor: Input, binary: memoryview) -> list[bytes]:
    count = tensor.shape[0]
    try:
        if tensor.data is None:
            files = list(_elements(binary, count))
        else:
            texts = np.array(tensor.data, dtype=object).ravel()
            files = [
                b64decode(text.encode().translate(None, b"\r\n "), validate=True) for text in texts
            ]
    except (ValueError, AttributeError, struct.error) as error:
        raise invalid(
            "Each image must be Base64 in JSON, or follow its length of 4 bytes in binary data."
        ) from error
    if tensor.shape[1:] not in ([], [1]) or len(files) != count:
        raise invalid(f"The shape of {len(files)} encoded images is [N] or [N,1].")
    return files


def _elements(binary: memoryview, count: int) -> Iterator[bytes]:
    end = 0
    for _ in range(count):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(binary, end)[0]
        yield bytes(binary[start:end])
    if end != len(binary):
        raise ValueError
