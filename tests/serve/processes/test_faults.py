"""Overload and faults, in a real server process whose runtime a stand-in holds up or breaks."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from fgvc_bench.harness.serving import running_server
from tests.serve.helpers import (
    assert_same,
    begin_upload,
    command_line,
    connect,
    files,
    library,
    log_of,
    metric,
    wait_until,
    workers_of,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

QUEUE = 6
MIB = 2**20


@contextmanager
def steered(bundle, folder, *flags):
    (temporary := folder / "temporary").mkdir()
    root = os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])
    environment = {"STAND_IN": str(folder), "PYTHONPATH": root, "TMPDIR": str(temporary)}
    flags = "--runtime", "cpu", "--max-batch", 1, *flags
    with (
        running_server(
            bundle.folder, *flags, module="tests.serve.processes.stand_in", environment=environment
        ) as server,
        connect(server, limits=httpx.Limits(keepalive_expiry=1)) as client,
        ThreadPoolExecutor(32) as pool,
    ):

        @contextmanager
        def flag(name):
            (folder / name).touch()
            try:
                yield
            finally:
                (folder / name).unlink()

        yield SimpleNamespace(
            server=server,
            client=client,
            flag=flag,
            temporary=temporary,
            runs=lambda: (folder / "runs").stat().st_size,
            depth=lambda: metric(client, "fgvc_queue_depth"),
            post=lambda body, query="": pool.submit(client.post, f"/classify{query}", content=body),
        )


@pytest.fixture(scope="module", params=[1, 2], ids=lambda workers: f"{workers} workers")
def rig(request, bundle_of, tmp_path_factory):
    flags = "--workers", request.param, "--max-queue", QUEUE, "--max-upload", "4MiB"
    folder = tmp_path_factory.mktemp("rig")
    with steered(bundle_of("dcl"), folder, *flags, "--max-buffer", "12MiB") as rig:
        yield rig


def test_a_flood_is_refused_at_once_and_each_accepted_request_gets_its_own_answer(
    rig, uploads, bundle_of
):
    with rig.flag("hold"):
        posts = [rig.post(upload) for upload in uploads[:30]]
        wait_until(lambda: sum(post.done() for post in posts) + rig.depth() == len(posts))
        refused = [post.result() for post in posts if post.done()]
        assert len(refused) >= len(posts) - QUEUE * rig.server.workers
        assert {(r.status_code, r.json()["code"], r.headers["Retry-After"]) for r in refused} == {
            (503, "overloaded", "1")
        }
        assert [rig.client.get(probe).status_code for probe in ("/healthz", "/readyz")] == [200] * 2
    for post, answer in zip(posts, library(bundle_of("dcl")).classify(uploads[:30]), strict=True):
        if post.result() not in refused:
            assert_same(post.result().json(), answer)
    assert rig.post(uploads[0]).result().status_code == 200


def test_work_is_dropped_when_its_client_leaves_or_its_deadline_passes(rig, uploads):
    rig.post(uploads[0]).result()
    left = metric(rig.client, "fgvc_requests_total", status="499")
    with rig.flag("hold"):
        before, running = rig.runs(), rig.post(uploads[0])
        wait_until(lambda: rig.runs() == before + 1)
        with ExitStack() as clients:
            for upload in uploads[:3]:
                clients.enter_context(begin_upload(rig.server, len(upload), upload))
            wait_until(lambda: metric(rig.client, "fgvc_queue_depth") == 4)
        wait_until(lambda: rig.depth() == 1)
        late = [
            rig.post(uploads[1], "?timeout=0.1").result(),
            rig.client.post("/classify/batch?timeout=0.1", files=files(*uploads[:3])),
        ]
    assert [(r.status_code, r.json()["code"]) for r in late] == [(408, "timeout")] * 2
    assert running.result().status_code == rig.post(uploads[2]).result().status_code == 200
    assert rig.runs() == before + 2
    assert metric(rig.client, "fgvc_requests_total", status="499") == left + 3


def test_stalled_uploads_block_no_other_and_are_ended(rig, uploads):
    """Together they would overfill both the queue and the buffer."""
    with ExitStack() as stack:
        stalled = [
            stack.enter_context(begin_upload(rig.server, 4 * MIB, bytes(size)))
            for size in [99] * 20 + [3 * MIB] * 8
        ]
        assert [rig.post(upload).result().status_code for upload in uploads[:8]] == [200] * 8
        statuses = [connection.recv(12)[-3:] for connection in stalled]
    assert set(statuses) == {b"408", b"503"}
    assert rig.post(bytes(4 * MIB)).result().json()["code"] == "not_an_image"


def test_a_broken_runtime_gives_500_and_is_not_ready_until_it_recovers(rig, uploads):
    with rig.flag("broken"):
        failed = rig.client.post("/classify", content=uploads[0])
        probes = "/healthz", "/readyz", "/v2/health/ready", "/v2/models/dcl/ready"
        wait_until(lambda: [rig.client.get(p).status_code for p in probes] == [200, 503, 503, 503])
    assert (failed.status_code, failed.json()["code"]) == (500, "model_failed")
    assert "secret" not in failed.text
    wait_until(lambda: any("secret" in line.get("traceback", "") for line in log_of(rig.server)))
    wait_until(lambda: rig.client.get("/readyz").status_code == 200)


def test_a_hanging_runtime_times_out_and_is_not_ready(bundle_of, uploads, tmp_path):
    with steered(bundle_of("dcl"), tmp_path, "--timeout", 0.3) as rig:
        with rig.flag("hold"):
            assert rig.post(uploads[0]).result().status_code == 504
            wait_until(lambda: rig.client.get("/readyz").status_code == 503)
        wait_until(lambda: rig.client.get("/readyz").status_code == 200)
        with rig.flag("hold"):
            assert rig.post(uploads[0]).result().status_code == 504
            rig.server.process.terminate()
            assert rig.server.process.wait(30) == 1


def test_connections_that_start_no_request_are_ended(rig, uploads):
    address = "127.0.0.1", rig.client.base_url.port
    with ExitStack() as stack:
        silent, half, huge = (
            stack.enter_context(socket.create_connection(address, 30)) for _ in range(3)
        )
        half.sendall(b"POST /classify HTTP/1.1\r\nHost")
        with pytest.raises(ConnectionError):
            huge.sendall(b"GET / HTTP/1.1\r\nX: " + b"x" * 30 * MIB)
        assert silent.recv(1) == half.recv(1) == b""


def test_dead_workers_fail_their_requests_are_replaced_and_never_outlive_the_server(
    bundle_of, uploads, tmp_path
):
    with steered(bundle_of("dcl"), tmp_path, "--workers", 2) as rig:
        rig.post(uploads[0]).result()
        rig.temporary.rmdir()  # as a cleaner would
        with rig.flag("hold"):
            doomed = rig.post(uploads[0])
            wait_until(lambda: rig.depth() == 1)
            for worker in workers_of(rig.server):
                worker.kill()
            assert isinstance(doomed.exception(30), httpx.TransportError)
        for _ in range(12):
            with connect(rig.server) as fresh:
                assert fresh.post("/classify", content=uploads[0]).status_code == 200
        assert (rig.depth(), metric(rig.client, "fgvc_answers_total")) == (0, 13)
        children = psutil.Process(rig.server.process.pid).children()
        rig.server.process.kill()
        wait_until(lambda: not any(command_line(child.pid) for child in children))


@pytest.mark.slow
def test_a_stuck_worker_holds_up_no_metrics_and_keeps_its_counts(bundle_of, uploads, tmp_path):
    with steered(bundle_of("dcl"), tmp_path, "--workers", 2) as rig:
        for _ in range(12):
            with connect(rig.server) as fresh:
                fresh.post("/classify", content=uploads[0])
        assert metric(rig.client, "fgvc_answers_total") == 12
        (ours,) = (
            c.laddr
            for c in psutil.Process().net_connections()
            if c.raddr and c.raddr.port == rig.client.base_url.port and c.status == "ESTABLISHED"
        )
        (other,) = (
            worker
            for worker in workers_of(rig.server)
            if ours not in [c.raddr for c in worker.net_connections()]
        )
        other.suspend()
        try:
            assert metric(rig.client, "fgvc_answers_total") == 12
        finally:
            other.resume()


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_finishes_what_was_accepted_and_leaves_nothing(
    bundle_of, uploads, tmp_path, workers
):
    with steered(bundle_of("dcl"), tmp_path, "--workers", workers) as rig:
        family = [process := psutil.Process(rig.server.process.pid), *process.children()]
        assert not [m.path for p in family for m in p.memory_maps() if "/dev/shm" in m.path]
        with rig.flag("hold"), begin_upload(rig.server, len(uploads[0]), uploads[0][:9]) as begun:
            accepted = [rig.post(upload) for upload in uploads[:5]]
            wait_until(lambda: rig.depth() == 5)
            rig.server.process.terminate()
            wait_until(lambda: not is_listening(rig.server))
            begun.sendall(uploads[0][9:])
            reply = begun.dup()
        with reply:
            assert reply.recv(12) == b"HTTP/1.1 200"
        assert [post.result().status_code for post in accepted] == [200] * 5
        assert rig.server.process.wait(30) == 0
        wait_until(lambda: not any(command_line(member.pid) for member in family))
        assert not list(rig.temporary.iterdir())
        assert sum(line.get("status") == 200 for line in log_of(rig.server)) == 6


def is_listening(server):
    try:
        with connect(server) as client:
            return client.get("/healthz").is_success
    except httpx.TransportError:
        return False
