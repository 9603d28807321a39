"""A real server process on loopback, with one worker and with two."""

import gzip
import json
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from fgvc_bench.harness.serving import running_server
from tests.serve.helpers import assert_same, connect, files, library
from tests.support import command

LIMIT = 200_000


@pytest.fixture(scope="module", params=[1, 2], ids=lambda workers: f"{workers} workers")
def client(request, bundle_of):
    bundles = bundle_of("dcl").folder, f"pairs={bundle_of('pci').folder}", bundle_of("racnn").folder
    flags = "--workers", request.param, "--max-upload", LIMIT, "--runtime", "cpu"
    flags += "--allow-host", "Birds.example"
    with running_server(*bundles, *flags) as server, connect(server) as connection:
        yield connection


def test_a_form_and_a_raw_body_give_the_librarys_answer(client, uploads, bundle_of):
    expected = library(bundle_of("dcl")).classify(uploads[0])
    as_curl_sends_it = {"Content-Type": "application/x-www-form-urlencoded"}
    for response in (
        client.post("/classify", files={"file": ("鳥.jpg", uploads[0])}),
        client.post("/classify", content=uploads[0]),
        client.post("/classify", content=uploads[0], headers=as_curl_sends_it),
        client.post("/classify", content=iter([uploads[0][:99], uploads[0][99:]])),
    ):
        assert response.json()["model"] == "dcl"
        assert_same(response.json(), expected)


def test_the_query_chooses_the_model_and_the_number_of_classes(client, uploads, bundle_of):
    served = client.post("/classify?model=racnn&top_k=2", content=uploads[0]).json()
    assert (served["model"], len(served["predictions"]), len(served["regions"])) == ("racnn", 2, 2)
    assert_same(served, library(bundle_of("racnn")).classify(uploads[0], top_k=2))


def test_concurrent_requests_get_their_own_answers_beside_bad_ones(client, uploads, bundle_of):
    bodies = [body for upload in uploads for body in (upload, upload[:900])]
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(lambda body: client.post("/classify", content=body), bodies))
    assert {response.json()["code"] for response in responses[1::2]} == {"broken_image"}
    expected = library(bundle_of("dcl")).classify(uploads)
    for response, answer in zip(responses[::2], expected, strict=True):
        assert_same(response.json(), answer)


def test_a_batch_answers_in_order_and_a_bad_upload_harms_no_other(client, uploads, bundle_of):
    bad = b"", b"text", bytes(LIMIT + 1)
    response = client.post("/classify/batch", files=files(*uploads[:20], *bad, uploads[20]))
    results = response.json()["results"]
    assert [result["code"] for result in results[20:23]] == [
        "empty_image",
        "not_an_image",
        "too_large",
    ]
    expected = library(bundle_of("dcl")).classify(uploads[:21])
    for result, answer in zip(results[:20] + results[23:], expected, strict=True):
        assert_same(result, answer)


def test_concurrent_pairs_never_meet(client, uploads, bundle_of):
    def post(pair):
        form = {"file": pair[0], "partner": pair[1]}
        return client.post("/classify/pair?model=pairs", files=form).json()["results"]

    pairs, classifier = (
        list(zip(uploads[:16], uploads[-16:], strict=True)),
        library(bundle_of("pci")),
    )
    with ThreadPoolExecutor(8) as pool:
        for pair, results in zip(pairs, pool.map(post, pairs), strict=True):
            for result, answer in zip(results, classifier.classify_pair(*pair), strict=True):
                assert_same(result, answer)


FORM = {"Content-Type": "multipart/form-data; boundary=b"}
CUT_SHORT = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nabc'
REFUSALS = [
    ("/classify", {}, 400, "empty_image"),
    ("/classify", {"json": {"url": "photo.jpg"}}, 415, "not_an_image"),
    ("/classify", {"content": bytes(LIMIT + 1)}, 413, "too_large"),
    ("/classify", {"files": files(bytes(LIMIT + 1))}, 413, "too_large"),
    ("/classify", {"files": {"image": b"x"}}, 400, "missing_file"),
    ("/classify", {"files": files(b"x", b"y")}, 400, "too_many_files"),
    ("/classify", {"content": CUT_SHORT, "headers": FORM}, 400, "bad_multipart"),
    (
        "/classify",
        {"content": b"x", "headers": {"Content-Type": "multipart/form-data"}},
        400,
        "bad_multipart",
    ),
    ("/classify", {"files": files(b"x"), "data": {"model": "racnn"}}, 400, "unknown_field"),
    ("/classify", {"files": {"file": b"x", "partner": b"y"}}, 400, "unknown_field"),
    ("/classify/batch", {"files": files(b"x"), "data": {"topk": "1"}}, 400, "unknown_field"),
    ("/reload", {"data": {"model": "racnn"}}, 400, "unknown_field"),
    ("/classify?topk=1", {"content": b"x"}, 422, "bad_query"),
    ("/classify?model=dcl&model=racnn", {"content": b"x"}, 422, "bad_query"),
    ("/embed?top_k=1", {"content": b"x"}, 422, "bad_query"),
    ("/preview?model=racnn", {"content": b"x"}, 422, "bad_query"),
    ("/reload?name=dcl", {}, 422, "bad_query"),
    ("/v2/models/dcl/infer?top_k=1", {}, 422, "bad_query"),
    ("/v2/repository/models/dcl/load?model=racnn", {}, 422, "bad_query"),
    ("/classify", {"content": b"x", "headers": {"Content-Encoding": "br"}}, 415, "bad_encoding"),
    ("/classify?top_k=0", {"content": b"x"}, 422, "bad_query"),
    ("/classify?explain=maybe", {"content": b"x"}, 422, "bad_query"),
    ("/classify?timeout=nan", {"content": b"x"}, 422, "bad_query"),
    (
        "/classify",
        {"content": b"xyz", "headers": {"Content-Encoding": "gzip"}},
        400,
        "bad_encoding",
    ),
    ("/classify?model=absent", {"content": b"x"}, 404, "unknown_model"),
    ("/classify/batch", {"content": b"x"}, 415, "not_multipart"),
    ("/classify/batch", {"files": files(*[b"x"] * 257)}, 413, "too_many_files"),
    ("/classify/pair", {"files": {"file": b"x", "partner": b"y"}}, 400, "no_pair_graph"),
    ("/classify/pair?model=pairs", {"files": files(b"x")}, 400, "missing_file"),
    ("/docs", {}, 405, "method_not_allowed"),
    ("/models", {}, 405, "method_not_allowed"),
    ("/predict", {}, 404, "not_found"),
]


@pytest.mark.parametrize(
    ("path", "options", "status", "code"), REFUSALS, ids=[r[3] for r in REFUSALS]
)
def test_a_bad_request_gets_its_status_and_cause(client, path, options, status, code):
    response = client.post(path, **options)
    assert (response.status_code, response.json()["code"]) == (status, code)
    assert response.json()["detail"].endswith(".")


def test_an_option_in_the_wrong_place_is_told_its_place(client, uploads):
    response = client.post("/classify", files=files(uploads[0]), data={"top_k": "1"})
    assert "add ?top_k=" in response.json()["detail"]
    assert "top_k" in client.post("/classify?topk=1", content=uploads[0]).json()["detail"]
    assert client.get("/models?model=racnn").json()["code"] == "bad_query"


def test_what_is_sent_in_place_of_an_image_is_named(client, uploads):
    bodies = {
        b'{"url": "https://birds.example/a.jpg"}': "JSON",
        b"[255, 216, 255]": "JSON",
        b"file=@photo.jpg": "a URL-encoded form",
        CUT_SHORT: "a form under another Content-Type",
        gzip.compress(uploads[0]): "gzip data",
        uploads[0].translate(None, b"\0\r\n"): "a file from which `curl -d`",
        b"https://birds.example/a?b=c": "a URL.",
        b"photo.jpg": "a file's name",
        b"iVBORw0KGgo=": "Base64",
        b"%PDF-1.7": "a PDF",
        b"PK\x03\x04\0": "a ZIP",
        b'<?xml version="1.0"?>\n<svg>': "an SVG",
        b"<!DOCTYPE html>": "a web page",
        b"\0\0\0\x18ftypqt  \0\0\0\0": "a video",
        b"\x93NUMPY\x01\0": "a NumPy file",
        uploads[0].decode(errors="replace").encode(): "a file that was read as text",
        str(uploads[0]).encode(): "a file that was read as text",
        b"[object File]": "a JavaScript value",
    }
    as_curl_sends_it = {"Content-Type": "application/x-www-form-urlencoded"}
    for body, name in bodies.items():
        response = client.post("/classify", content=body, headers=as_curl_sends_it)
        assert (response.status_code, response.json()["code"]) == (415, "not_an_image")
        assert f"but {name}" in response.json()["detail"]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize(
    "words",
    [
        ["-F", "file=@a.jpg"],
        ["--data-binary", "@a.jpg", "-H", "Expect: 100-continue"],
        ["--data-binary", "@a.jpg", "-H", "Transfer-Encoding: chunked"],
    ],
    ids=["form", "continued", "chunked"],
)
def test_a_client_that_asks_for_http2_is_answered_and_keeps_its_connection(
    client, uploads, tmp_path, words
):
    (tmp_path / "a.jpg").write_bytes(uploads[0])
    url = str(client.base_url.join("/classify?top_k=1"))
    curl = ["curl", "-sq", "--noproxy", "*", "--http2", "-w", "\n%{num_connects}\n", *words]
    printed = subprocess.check_output([*curl, url, url], cwd=tmp_path, timeout=60)
    expected = client.post(url, content=uploads[0]).json()
    assert list(map(json.loads, printed.splitlines())) == [expected, 1, expected, 0]


def test_requests_for_an_upgrade_may_follow_each_other_in_one_packet(client, uploads):
    head = b"POST /classify HTTP/1.1\r\nHost: localhost\r\nUpgrade: h2c\r\nContent-Length: %d\r\n"
    requests = [
        head % len(uploads[0]) + b"Connection: %s\r\n\r\n" % options + uploads[0]
        for options in (b"Upgrade", b"Upgrade", b"Upgrade, close")
    ]
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30) as connection:
        connection.sendall(b"".join(requests))
        with connection.makefile("rb") as replies:
            assert re.findall(rb"HTTP/1.1 (\d+)", replies.read()) == [b"200"] * 3


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 9000000000\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (LIMIT + 1, bytes(LIMIT + 1)),
    ],
    ids=["declared", "chunked"],
)
def test_a_huge_upload_is_refused_before_it_ends(client, rest):
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30) as connection:
        connection.sendall(b"POST /classify HTTP/1.1\r\nHost: localhost\r\n" + rest)
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_models_and_probes(client, bundle_of):
    assert client.base_url.host == "127.0.0.1"
    assert [client.get(probe).status_code for probe in ("/healthz", "/readyz")] == [200, 200]
    cards = client.get("/models").json()["models"]
    assert [(card["name"], card["method"]) for card in cards][:2] == [
        ("dcl", "dcl"),
        ("pairs", "pci"),
    ]
    assert (cards[0]["runtime"], cards[0]["variant"]) == ("cpu", "fp32")
    assert tuple(cards[0]["labels"]) == bundle_of("dcl").manifest.labels


def test_the_docs_page_needs_no_other_host_and_describes_the_upload(client):
    links = re.findall(r'(?:src|href)="([^"]+)"', client.get("/docs").text)
    assert len(links) >= 2
    assert all(re.match(r"[\w-]+/", link) and client.get(link).is_success for link in links)
    body = client.get("/openapi.json").json()["paths"]["/classify"]["post"]["requestBody"]
    assert body["content"]["multipart/form-data"]["schema"]["required"] == ["file"]


def test_the_docs_describe_every_parameter_and_their_example_is_answered(client):
    paths = client.get("/openapi.json").json()["paths"]
    operations = [operation for ways in paths.values() for operation in ways.values()]
    assert all(p["description"] for each in operations for p in each.get("parameters", ()))
    assert all(each["responses"]["5XX"]["description"].endswith(".") for each in operations)
    body = paths["/v2/models/{name}/infer"]["post"]["requestBody"]["content"]["application/json"]
    assert client.post("/v2/models/dcl/infer", json=body["example"]).status_code == 200


@pytest.mark.parametrize("workers", [1, 2])
def test_a_port_in_use_is_an_error_and_never_shared(client, bundle_of, workers):
    port = client.base_url.port
    result = command("serve", bundle_of("dcl").folder, "--port", port, "--workers", workers)
    assert result.returncode == 1
    assert "another --port" in result.stderr


def test_explaining_and_embedding_give_the_librarys_results(client, uploads, bundle_of):
    classifier = library(bundle_of("dcl"))
    served = client.post("/classify?explain=true", content=uploads[0]).json()
    assert_same(served, classifier.classify(uploads[0], explain=True))
    embedded = client.post("/embed", files=files(uploads[0])).json()
    assert embedded["variant"] == classifier.runtime.file.precision
    assert embedded["embedding"] == pytest.approx(classifier.embed(uploads[0]).tolist(), abs=1e-6)


@pytest.mark.parametrize("agent", ["Mozilla/5.0", "any"])
def test_other_sites_pages_get_nothing_from_a_server_without_a_key(client, agent):
    page = {"User-Agent": agent, "Origin": "https://other.example"}
    assert "Access-Control-Allow-Origin" not in client.get("/models", headers=page).headers
    hosts = "other.example:8000", "localhost.example", "localhost:8000", "[::1]", "birds.example:81"
    statuses = [client.get("/models", headers=page | {"Host": h}).status_code for h in hosts]
    assert statuses == [403, 403, 200, 200, 200]
    for foreign in page, {"User-Agent": agent, "Sec-Fetch-Site": "cross-site"}:
        for route in "/reload", "/v2/repository/models/dcl/load":
            assert client.post(route, headers=foreign).json()["code"] == "foreign_page"
    own = {"Host": "birds.example", "Origin": "http://birds.example"}
    assert client.post("/reload?model=absent", headers=own).json()["code"] == "unknown_model"


def test_every_public_sample_gives_the_librarys_answer(client, bundle_of, real_data):
    classifier = library(bundle_of("dcl"))
    for path in sorted((real_data / "formats").rglob("*.*")):
        if path.suffix != ".txt" and path.stat().st_size <= LIMIT:
            served = client.post("/classify", content=path.read_bytes()).json()
            assert_same(served, classifier.classify(path))
