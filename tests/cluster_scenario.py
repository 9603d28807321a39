"""Run by test_cluster.py in a network namespace: BUNDLE PHOTOS FOLDER."""

import csv
import json
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

import fgvc
from fgvc_bench.harness.serving import running_server
from tests.serve.helpers import assert_same, connect, metric, wait_until

bundle, photos, folder = map(Path, sys.argv[1:])
paths = sorted(photos.rglob("*.jpg"))
uploads = [path.read_bytes() for path in paths]
expected = fgvc.load(bundle, device="cpu", threads=1).classify(uploads)
KEY = {"X-API-Key": "cluster-key"}


def replicas():
    """Ray names its processes. The namespace holds no process but this test's."""
    return [p for p in psutil.Process().children(True) if "ServeReplica" in "".join(p.cmdline())]


def serving(cluster):
    flags = "--ray", cluster.address, "--cpus", 1, "--max-upload", "1MiB"
    with (
        running_server(bundle, *flags, environment={"FGVC_API_KEY": KEY["X-API-Key"]}) as server,
        connect(server, headers=KEY) as client,
        ThreadPoolExecutor(32) as pool,
    ):
        answer = client.post("/classify", files={"file": uploads[0]})
        assert_same(answer.json(), expected[0])
        assert len(answer.headers.get_list("X-Request-ID")) == 1
        assert client.get("/models", headers={"X-API-Key": "wrong"}).status_code == 401
        assert client.post("/classify", content=bytes(2**21)).json()["code"] == "too_large"
        assert all(client.get(p).is_success for p in ("/", "/page/main.js", "/readyz", "/v2"))
        assert len(replicas()) == 1

        stop, statuses = threading.Event(), Counter()

        def keep_asking(index):
            with connect(server, headers=KEY) as own:
                while not stop.is_set():
                    response = own.post("/classify", content=uploads[index])
                    statuses[response.status_code] += 1
                    if response.is_success:
                        assert_same(response.json(), expected[index])

        def answering():
            time.sleep(0.5)
            text = client.get("/metrics").text
            lines = [x for x in text.splitlines() if x.startswith("fgvc_answers_total")]
            return {x.split('replica="')[1].split('"')[0] for x in lines if not x.endswith(" 0.0")}

        clients = [pool.submit(keep_asking, index) for index in range(32)]
        try:
            wait_until(lambda: len(answering()) == 2, 120)
            assert len({replica.ppid() for replica in replicas()}) == 2  # one on each node
            assert client.post("/reload").status_code == 200
            assert statuses.keys() == {200}
            before = answering()
            replicas()[0].kill()
            wait_until(lambda: answering() - before, 120)
        finally:
            stop.set()
        for one in clients:
            one.result()
        assert statuses.total() - statuses[200] <= 2 * len(clients), statuses
        assert metric(client, "fgvc_answers_total") > 0
        server.process.terminate()
        assert server.process.wait(120) == 0
    wait_until(lambda: not replicas())
    return statuses


def classifying(cluster):
    for copy in range(4):
        (folder / f"photos/{copy}").mkdir(parents=True)
        for number, path in enumerate(paths):
            (folder / f"photos/{copy}/{number}.jpg").symlink_to(path)
    (folder / "photos/broken.jpg").write_text("text")
    words = "-m", "fgvc", bundle, "photos", "--out", "out.csv", "--ray", cluster.address, "--cpus=1"
    subprocess.run([sys.executable, *words], cwd=folder, check=True)
    with (folder / "out.csv").open(encoding="utf-8-sig") as file:
        *rows, broken = sorted(csv.DictReader(file), key=lambda row: row["path"])
    assert len(rows) == 4 * len(paths)
    assert "not an image" in broken["error"]
    for row in rows:
        assert (
            abs(float(row["probability"]) - expected[int(Path(row["path"]).stem)].probability)
            < 1e-4
        )


node = {"num_cpus": 1, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
try:
    cluster.add_node(**node)
    print("Statuses:", json.dumps(serving(cluster)))
    classifying(cluster)
finally:
    cluster.shutdown()
