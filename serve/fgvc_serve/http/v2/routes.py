"""The routes below /v2."""

from functools import partial
from importlib.metadata import version as installed_version
from typing import Annotated, Any

from fastapi import FastAPI, Path, Request, Response

from fgvc.runtimes import RUNTIMES
from fgvc_serve.errors import RequestError
from fgvc_serve.http.admission import RequestContext
from fgvc_serve.http.operations import OPEN, refuse_any_body, reload_model
from fgvc_serve.http.queries import NO_QUERY, refuse_any_query
from fgvc_serve.http.v2 import inputs, outputs
from fgvc_serve.http.v2.messages import (
    HEADER_LENGTH,
    InferenceResponse,
    ModelMetadata,
    ServerMetadata,
    Tensor,
    invalid,
)
from fgvc_serve.inference.model import ServedModel
from fgvc_serve.inference.service import Service

Name = Annotated[str, Path(description="A name in /models")]

_TENSOR = {
    "type": "object",
    "required": ["name", "shape", "datatype"],
    "properties": {
        "name": {"enum": [inputs.INPUT]},
        "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}},
        "datatype": {"enum": ["UINT8", "BYTES"]},
        "data": {"type": "array", "items": {}},
    },
}
_REQUEST = {
    "type": "object",
    "required": ["inputs"],
    "properties": {
        "id": {"type": ["string", "null"]},
        "inputs": {"type": "array", "items": _TENSOR},
        "outputs": {"type": ["array", "null"], "items": {"type": "object", "required": ["name"]}},
    },
}
_GREY_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg=="
)
_EXAMPLE = {
    "inputs": [{"name": inputs.INPUT, "shape": [1], "datatype": "BYTES", "data": [_GREY_PNG]}],
    "outputs": [{"name": "label"}, {"name": "probabilities"}],
}
_CONTENT = {"application/json": {"schema": _REQUEST, "example": _EXAMPLE}}
_BODY = {"requestBody": {"required": True, "content": _CONTENT}}


def add_protocol(app: FastAPI, service: Service) -> None:
    get, post = (partial(add, tags=["Open Inference Protocol"]) for add in (app.get, app.post))

    def find_model(name: str, request: Request) -> ServedModel:
        model = service.model(name)
        # Triton's clients often name version 1, the only one of a model that has no others.
        if request.path_params.get("version", "1") not in ("1", model.card.version):
            raise RequestError(404, "unknown_model", "The model has no such version. Leave it out.")
        return model

    @get("/v2", dependencies=NO_QUERY)
    async def server_metadata() -> ServerMetadata:
        extensions = ["binary_tensor_data", "classification", "model_configuration"]
        return ServerMetadata(name="fgvc", version=installed_version("fgvc"), extensions=extensions)

    @get("/v2/health/live", openapi_extra=OPEN)
    async def server_live() -> dict[str, bool]:
        return {"live": True}

    @get("/v2/health/ready", openapi_extra=OPEN)
    async def server_ready() -> dict[str, bool]:
        await service.require_ready()
        return {"live": True, "ready": True}  # The protocol's versions differ on the key.

    @get("/v2/models/{name}/ready", openapi_extra=OPEN)
    @get("/v2/models/{name}/versions/{version}/ready", include_in_schema=False)
    async def model_ready(name: Name, request: Request) -> dict[str, str | bool]:
        await service.require_ready(find_model(name, request))
        return {"name": name, "ready": True}

    @get("/v2/models/{name}", dependencies=NO_QUERY)
    @get("/v2/models/{name}/versions/{version}", dependencies=NO_QUERY, include_in_schema=False)
    async def model_metadata(name: Name, request: Request) -> ModelMetadata:
        model = find_model(name, request)
        size = model.card.preprocessing.size
        return ModelMetadata(
            name=name,
            versions=[model.card.version],
            platform=RUNTIMES[model.card.runtime].platform,
            inputs=[Tensor(name=inputs.INPUT, datatype="UINT8", shape=[-1, size, size, 3])],
            outputs=outputs.output_tensors(model.route.manifest),
        )

    @get("/v2/models/{name}/config", dependencies=NO_QUERY)
    @get(
        "/v2/models/{name}/versions/{version}/config",
        dependencies=NO_QUERY,
        include_in_schema=False,
    )
    async def model_configuration(name: Name, request: Request) -> dict[str, Any]:
        """The metadata again in Triton's own form, which many of its clients read first."""
        metadata = await model_metadata(name, request)

        def described(tensor: Tensor) -> dict[str, Any]:
            kind = f"TYPE_{tensor.datatype.replace('BYTES', 'STRING')}"
            return {"name": tensor.name, "data_type": kind, "dims": tensor.shape[1:]}

        return {
            "name": name,
            "platform": metadata.platform,
            "max_batch_size": service.limits.max_files,
            "input": [described(tensor) | {"format": "FORMAT_NHWC"} for tensor in metadata.inputs],
            "output": list(map(described, metadata.outputs)),
        }

    @post("/v2/models/{name}/infer", response_model=InferenceResponse, openapi_extra=_BODY)
    @post("/v2/models/{name}/versions/{version}/infer", include_in_schema=False)
    async def infer(name: Name, request: Request) -> Response:
        """`image` is UINT8 [N,S,S,3], which goes to the graph as it is, or N files as BYTES.

        In JSON each file is Base64 text. The example's is a PNG of one grey pixel.
        """
        await refuse_any_query(request)
        with RequestContext(service, request, name) as context:
            body = await context.upload.body(service.limits.max_body)
            length = inputs.json_length(body, request.headers.get(HEADER_LENGTH))
            async with context.admit(1, None) as model:
                parse = (
                    partial(inputs.parse, body, length, service.limits)
                    if length or HEADER_LENGTH not in request.headers
                    else partial(
                        inputs.parse_raw, body, model.card.preprocessing.size, service.limits
                    )
                )
                message, images = await service.decoder.decode(parse)
            del body, parse  # Encoded images are copies, so it would stay beside them.
            if message.model_name not in (None, name):
                raise invalid("`model_name` differs from the model in the URL. Leave it out.")
            timeout = message.parameters.timeout / 1e6 if message.parameters else None
            async with context.admit(len(images), timeout) as model:
                find_model(name, request)
                _require_size(images, model.card.preprocessing.size)
                wanted = outputs.requested_outputs(message, model.route.manifest)
                any_stage = {output.name for output in wanted} <= outputs.OF_ANY_STAGE
                route = model.route if any_stage else model.route.full_only
                results = await context.map(images, partial(model.run, route=route))
        return outputs.respond(model, message, wanted, [model.counted(r) for r in results])

    @post("/v2/repository/models/{name}/load", dependencies=NO_QUERY)
    async def load_model(name: Name, request: Request) -> dict[str, str]:
        """Reload the model, as /reload does. It takes no `config` and no files."""
        await refuse_any_body(service, request, "Change the bundle on disk, and then load it.")
        await reload_model(service, service.model(name).card.name)
        return {}


def _require_size(images: inputs.Images, size: int) -> None:
    if not isinstance(images[0], bytes) and images[0].shape != (size, size, 3):
        raise invalid(
            f"Pixels must have the shape [N,{size},{size},3]. Send photos of other sizes encoded, "
            "as BYTES."
        )
