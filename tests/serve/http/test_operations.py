"""Reloading, the API key, metrics and the log, in a real server process."""

import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from fgvc_bench.harness.serving import running_server
from tests.serve.helpers import connect, log_of, metric, wait_until

KEY = "s3cret-key"
SITE = "https://birds.example"


@pytest.fixture(scope="module", params=[1, 2], ids=lambda workers: f"{workers} workers")
def rig(request, bundle_of, tmp_path_factory):
    """It is set up through the environment alone."""
    folder = tmp_path_factory.mktemp("served")
    (current := folder / "current").symlink_to(bundle_of("dcl").folder)
    (folder / "key").write_text(f"\ufeff{KEY}\r\n")
    environment = {
        "FGVC_BUNDLES": f'{current} b"ird\\={bundle_of("baseline").folder}',
        "FGVC_WORKERS": str(request.param),
        "FGVC_API_KEY_FILE": str(folder / "key"),
        "FGVC_CORS_ORIGIN": SITE,
        "FGVC_RUNTIME": "cpu",
    }

    def point_at(target):
        (folder / "next").symlink_to(target)
        (folder / "next").replace(current)

    with (
        running_server(environment=environment) as server,
        connect(server, headers={"Authorization": f"Bearer {KEY}"}) as client,
    ):
        assert server.workers == request.param
        yield SimpleNamespace(server=server, client=client, point_at=point_at)


def version(client, upload):
    return client.post("/classify", content=upload).raise_for_status().json()["version"]


def open_files(server):
    process = psutil.Process(server.process.pid)
    return sum(member.num_fds() for member in (process, *process.children()))


def test_reloading_under_load_fails_no_request_and_leaks_no_file(rig, bundle_of, uploads):
    stop = threading.Event()

    def keep_asking():
        seen = set()
        with connect(rig.server, headers={"X-API-Key": KEY}) as client:
            while not stop.is_set():
                seen.add(version(client, uploads[0]))
        return seen

    bundles, before = [bundle_of("racnn"), bundle_of("dcl")], open_files(rig.server)
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            for bundle in bundles * 2:
                rig.point_at(bundle.folder)
                cards = rig.client.post("/reload?model=current").json()["models"]
                assert cards[0]["version"] == bundle.manifest.version
                for _ in range(6):  # New connections reach every worker.
                    with connect(rig.server, headers={"X-API-Key": KEY}) as fresh:
                        assert version(fresh, uploads[0]) == bundle.manifest.version
        finally:
            stop.set()
    assert len(set.union(*(client.result() for client in clients))) == 2
    wait_until(lambda: open_files(rig.server) <= before + 2, 10)


def flip_a_byte(folder, manifest):
    (folder / "model.onnx").write_bytes((folder / "model.onnx").read_bytes() + b"!")


def point_outside(folder, manifest):
    manifest["graphs"]["model"]["variants"][0]["file"] = "../model.onnx"


def misdescribe(folder, manifest):
    manifest["graphs"]["model"]["outputs"]["heatmap"] = [99, 99]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (flip_a_byte, "does not have the hash"),
        (point_outside, "may lead outside"),
        (lambda _, manifest: manifest.update(format_version=99), "has format 99"),
        (misdescribe, "does not give the outputs"),
    ],
)
def test_a_bad_bundle_is_refused_with_the_reason_and_the_old_one_stays(
    rig, bundle_of, uploads, tmp_path, spoil, reason
):
    before = version(rig.client, uploads[0])
    folder = shutil.copytree(bundle_of("pci").folder, tmp_path / "new")
    manifest = json.loads((folder / "manifest.json").read_text())
    spoil(folder, manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    rig.point_at(folder)
    response = rig.client.post("/reload")
    assert (response.status_code, response.json()["code"]) == (409, "reload_failed")
    assert reason in response.json()["detail"]
    assert version(rig.client, uploads[0]) == before


def test_all_but_the_probes_and_the_pages_need_the_key(rig):
    paths = rig.client.get("/openapi.json").json()["paths"]
    routes = [(m, path.format(name="current")) for path, ways in paths.items() for m in ways]
    with connect(rig.server) as stranger:
        answered = {p for m, p in routes if stranger.request(m, p).status_code != 401}
        probes = "/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"
        assert answered == {*probes, "/v2/models/current/ready"}
        assert [stranger.get(p).status_code for p in ("/", "/page/main.js", "/docs")] == [200] * 3
        assert stranger.post("/preview").status_code == 401
        for wrong in f"Bearer {KEY}x", f"Basic {KEY}", "Bearer", b"Bearer \xff":
            refused = stranger.get("/models", headers={"Authorization": wrong})
            assert (refused.status_code, refused.json()["code"]) == (401, "unauthorized")


def test_only_the_named_site_may_read_answers(rig):
    def allowed(origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        with connect(rig.server) as browser:
            headers = browser.options("/classify", headers=asking).headers
        return headers.get("Access-Control-Allow-Origin")

    assert (allowed(SITE), allowed("https://other.example")) == (SITE, None)


def test_metrics_are_summed_over_the_workers(rig, uploads):
    name = 'b"ird\\'
    for upload in *uploads[:12], b"junk":
        with connect(rig.server, headers={"X-API-Key": KEY}) as fresh:
            fresh.post("/classify", params={"model": name}, content=upload)
    assert metric(rig.client, "fgvc_answers_total", model=name, stage="full") == 12
    assert metric(rig.client, "fgvc_batch_size_sum", model=name) == 12
    stages = "upload", "decode", "queue", "model"
    counts = [metric(rig.client, "fgvc_stage_seconds_count", model=name, stage=s) for s in stages]
    assert counts == [13, 12, 12, 12]
    assert metric(rig.client, "fgvc_requests_total", route="/classify", status="415") == 1


def test_the_log_has_each_requests_id_and_nothing_of_its_upload(rig):
    form = {"file": ("private.jpg", b"private content")}
    named = rig.client.post("/classify", files=form, headers={"X-Request-ID": "abc-1"})
    rig.client.post("/classify?private=private", files=form)
    odd = rig.client.post("/private", headers={"X-Request-ID": '"private" {}'})
    assert named.headers["X-Request-ID"] == "abc-1"
    assert re.fullmatch("[0-9a-f]{16}", odd.headers["X-Request-ID"])

    def line_of(response):
        wanted = response.headers["X-Request-ID"]
        return next((x for x in log_of(rig.server) if x.get("request_id") == wanted), None)

    wait_until(lambda: line_of(named) and line_of(odd))
    expected = {"route": "/classify", "status": 415, "code": "not_an_image", "model": "current"}
    assert expected.items() <= line_of(named).items()
    assert not re.search(f"private|{KEY}", rig.server.log.read_text())
