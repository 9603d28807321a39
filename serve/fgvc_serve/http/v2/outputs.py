"""From a model's results to an inference response."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from fastapi import Response
from numpy.typing import NDArray

from fgvc.answers import StageResult
from fgvc.bundle.manifest import MAIN_GRAPH, Manifest
from fgvc_serve.http.v2.messages import (
    HEADER_LENGTH,
    InferenceRequest,
    InferenceResponse,
    InputParameters,
    Output,
    OutputParameters,
    RequestedOutput,
    Tensor,
    invalid,
)
from fgvc_serve.inference.model import ServedModel

# What a cascade's first stage can give as well as the full model.
OF_ANY_STAGE = {"logits", "probabilities", "label", "unknown"}
_DATATYPES = {"f": "FP32", "b": "BOOL", "O": "BYTES"}


def output_tensors(manifest: Manifest) -> list[Tensor]:
    """The graph's raw outputs, followed by those that the server derives from them."""
    shapes = manifest.graphs[MAIN_GRAPH].outputs | {"probabilities": (len(manifest.labels),)}
    if manifest.glances:
        shapes["zoom"] = (4,)
    tensors = [Tensor(name=name, datatype="FP32", shape=[-1, *s]) for name, s in shapes.items()]
    tensors.append(Tensor(name="label", datatype="BYTES", shape=[-1]))
    if manifest.detects_unknown:
        tensors.append(Tensor(name="unknown", datatype="BOOL", shape=[-1]))
    return tensors


def requested_outputs(request: InferenceRequest, manifest: Manifest) -> list[RequestedOutput]:
    names = [tensor.name for tensor in output_tensors(manifest)]
    for output in request.outputs or ():
        if output.name not in names:
            raise invalid(f"The model's outputs are {', '.join(names)}.")
        ranks = output.parameters and output.parameters.classification
        if ranks and output.name not in ("logits", "probabilities"):
            raise invalid("Only logits and probabilities can be given as a classification.")
    return request.outputs or [RequestedOutput(name=name) for name in names]


def respond(
    model: ServedModel,
    request: InferenceRequest,
    wanted: Sequence[RequestedOutput],
    results: Sequence[StageResult],
) -> Response:
    labels, outputs, blocks = model.card.labels, [], []
    all_binary = bool(request.parameters and request.parameters.binary_data_output)
    for requested in wanted:
        options = requested.parameters or OutputParameters()
        values = _values(requested.name, results, labels)
        if options.classification:
            values = _ranked(values, labels, options.classification)
        output = Output(
            name=requested.name, datatype=_DATATYPES[values.dtype.kind], shape=list(values.shape)
        )
        if all_binary if options.binary_data is None else options.binary_data:
            blocks.append(_binary(values))
            output.parameters = InputParameters(binary_data_size=len(blocks[-1]))
        else:
            output.data = values.ravel().tolist()
        outputs.append(output)
    response = InferenceResponse(
        model_name=model.card.name,
        model_version=model.card.version,
        id=request.id or "",
        parameters={"variant": model.card.variant},
        outputs=outputs,
    )
    head = response.model_dump_json(exclude_none=True).encode()
    if not blocks:
        return Response(head, media_type="application/json")
    headers = {HEADER_LENGTH: str(len(head))}
    return Response(b"".join([head, *blocks]), 200, headers, "application/octet-stream")


def _values(name: str, results: Sequence[StageResult], labels: Sequence[str]) -> NDArray[Any]:
    match name:
        case "label":
            return np.array([labels[int(r.row["logits"].argmax())] for r in results], dtype=object)
        case "unknown":
            return np.array([result.unknown for result in results], dtype=bool)
        case "zoom":
            return np.array([result.picture.frame.box for result in results], dtype="<f4")
        case "probabilities":
            return np.array([result.probabilities for result in results], dtype="<f4")
    return np.array([result.row[name] for result in results], dtype="<f4")


def _ranked(scores: NDArray[Any], labels: Sequence[str], count: int) -> NDArray[Any]:
    order = np.argsort(-scores, kind="stable")[:, : min(count, len(labels))]
    rows = zip(scores, order, strict=True)
    return np.array([[f"{row[i]:f}:{i}:{labels[i]}" for i in top] for row, top in rows], object)


def _binary(values: NDArray[Any]) -> bytes:
    if values.dtype != object:
        return values.tobytes()
    return b"".join(struct.pack("<I", len(text)) + text for text in map(str.encode, values.flat))
