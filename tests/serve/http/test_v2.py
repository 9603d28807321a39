"""The Open Inference Protocol, through NVIDIA's own client."""

import json
from base64 import b64encode

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException

from fgvc.bundle.probes import probe_images
from fgvc_bench.harness.serving import running_server
from tests.serve.helpers import connect, library
from tests.support import SIZE

INFER = "/v2/models/racnn/infer"
HEADER_LENGTH = "Inference-Header-Content-Length"


@pytest.fixture(scope="module")
def server(bundle_of):
    with running_server(bundle_of("racnn").folder, "--runtime", "cpu") as server:
        yield server


@pytest.fixture(scope="module")
def http(server):
    with connect(server) as client:
        yield client


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


def tensor(values, binary=True):
    datatype = "BYTES" if values.dtype == object else "UINT8"
    return [triton.InferInput("image", values.shape, datatype).set_data_from_numpy(values, binary)]


def test_health_and_metadata(client, bundle_of):
    version = bundle_of("racnn").manifest.version
    assert client.is_server_live()
    assert client.is_server_ready()
    asked = ("racnn", ""), ("racnn", version), ("racnn", "1"), ("racnn", "2"), ("other", "")
    assert [client.is_model_ready(*model) for model in asked] == [True] * 3 + [False] * 2
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("racnn")
    assert metadata["versions"] == [version]
    assert metadata["inputs"] == [
        {"name": "image", "datatype": "UINT8", "shape": [-1, SIZE, SIZE, 3]}
    ]
    result = client.infer("racnn", tensor(probe_images(2, SIZE, SIZE)))
    for output in metadata["outputs"]:
        given = result.get_output(output["name"])
        assert (given["datatype"], given["shape"]) == (
            output["datatype"],
            [2, *output["shape"][1:]],
        )
    assert client.get_model_config("racnn")["input"][0]["dims"] == [SIZE, SIZE, 3]
    client.load_model("racnn")


@pytest.mark.parametrize(
    ("binary", "compression"), [(True, None), (False, None), (True, "gzip"), (False, "deflate")]
)
def test_pixels_give_the_graphs_own_outputs(client, bundle_of, binary, compression):
    pixels = probe_images(3, SIZE, SIZE)
    expected = library(bundle_of("racnn")).runtime.run(pixels)
    outputs = [triton.InferRequestedOutput(name, binary) for name in expected]
    result = client.infer(
        "racnn",
        tensor(pixels, binary),
        outputs=outputs,
        request_id="r1",
        request_compression_algorithm=compression,
    )
    assert result.get_response()["id"] == "r1"
    for name, values in expected.items():
        np.testing.assert_allclose(result.as_numpy(name), values, atol=1e-4)


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_encoded_images_give_the_librarys_answers(client, http, bundle_of, uploads, shape):
    expected = library(bundle_of("racnn")).classify(uploads[:3])
    images = tensor(np.array(uploads[:3], dtype=object).reshape(shape))
    result = client.infer("racnn", images)
    assert result.as_numpy("label").tolist() == [answer.label.encode() for answer in expected]
    assert result.as_numpy("unknown").tolist() == [answer.unknown for answer in expected]

    top_two = [triton.InferRequestedOutput("probabilities", class_count=2)]
    ranked = client.infer("racnn", images, outputs=top_two).as_numpy("probabilities")
    score, index, label = ranked[1, 1].decode().split(":")
    second = expected[1].predictions[1]
    assert (float(score), int(index), label) == (
        pytest.approx(second.probability, abs=1e-4),
        second.index,
        second.label,
    )

    texts = np.array([b64encode(upload).decode() for upload in uploads[:3]]).reshape(shape)
    image = {"name": "image", "shape": shape, "datatype": "BYTES", "data": texts.tolist()}
    reply = http.post(INFER, json={"inputs": [image], "outputs": [{"name": "label"}]}).json()
    assert reply["outputs"][0]["data"] == [answer.label for answer in expected]


@pytest.mark.parametrize(
    ("model", "values", "output", "message"),
    [
        ("other", np.zeros((1, SIZE, SIZE, 3), np.uint8), "logits", "no such model"),
        ("racnn", np.zeros((1, 3, SIZE, SIZE), np.uint8), "logits", f"N,{SIZE},{SIZE},3"),
        ("racnn", np.zeros((1, SIZE, SIZE, 3), np.uint8), "scores", "outputs are logits"),
        ("racnn", np.array([b"text"], dtype=object), "logits", "not an image"),
    ],
)
def test_the_client_shows_the_cause_of_a_refusal(client, model, values, output, message):
    with pytest.raises(InferenceServerException, match=message):
        client.infer(model, tensor(values), outputs=[triton.InferRequestedOutput(output)])


def test_a_raw_request_gives_every_output_as_binary_data(client, http, uploads):
    pixels = probe_images(1, SIZE, SIZE)
    as_long_as_pixels = uploads[0].ljust(pixels.size, b"\0")
    file = np.array(uploads[:1], dtype=object)
    for body, values in (pixels.tobytes(), pixels), (uploads[0], file), (as_long_as_pixels, file):
        reply = http.post(INFER, content=body, headers={HEADER_LENGTH: "0"})
        result = client.parse_response_body(
            reply.content, header_length=int(reply.headers[HEADER_LENGTH])
        )
        expected = client.infer("racnn", tensor(values))
        assert result.get_response() == expected.get_response()
        np.testing.assert_array_equal(result.as_numpy("logits"), expected.as_numpy("logits"))
    short = http.post(INFER, content=pixels.tobytes()[1:], headers={HEADER_LENGTH: "0"})
    assert f"{pixels.size} UINT8" in short.json()["error"]
    assert http.post(INFER, headers={HEADER_LENGTH: "0"}).json()["code"] == "empty_image"


def test_parameters_that_would_have_no_effect_are_refused(client):
    with pytest.raises(InferenceServerException, match="nothing was loaded"):
        client.load_model("racnn", config='{"max_batch_size": 8}')
    images = tensor(probe_images(1, SIZE, SIZE))
    shared = triton.InferRequestedOutput("logits")
    shared.set_shared_memory("region", 12)
    with pytest.raises(InferenceServerException, match="shared_memory_region"):
        client.infer("racnn", images, outputs=[shared])
    with pytest.raises(InferenceServerException, match="top_k"):
        client.infer("racnn", images, parameters={"top_k": 1})


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("a"), inner),
    max_leaves=8,
)


@given(
    st.sampled_from(["UINT8", "BYTES"]),
    st.lists(st.integers(0, 3) | st.just(2**70), max_size=4),
    st.none() | st.lists(VALUES, max_size=3),
    st.binary(max_size=12),
)
def test_a_malformed_tensor_is_the_clients_fault(http, datatype, shape, data, binary):
    image = {"name": "image", "shape": shape, "datatype": datatype}
    image |= {"parameters": {"binary_data_size": len(binary)}} if data is None else {"data": data}
    head = json.dumps({"inputs": [image]}).encode()
    length = {HEADER_LENGTH: str(len(head))}
    response = http.post(INFER, content=head + binary * (data is None), headers=length)
    assert 400 <= response.status_code < 500
    assert response.json().keys() == {"error", "detail", "code"}
