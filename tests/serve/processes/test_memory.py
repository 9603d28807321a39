"""Oversized uploads, against a real server process that may take little more memory."""

import gzip
import os
import struct
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image

from fgvc_bench.harness.serving import running_server
from tests.serve.helpers import begin_upload, connect, files
from tests.support import encoded

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limits")

MIB = 2**20
# Of PNGs that a small container decodes side by side, in turn, and not at all.
SIDES = 2500, 5000, 9000


def capped(server, client, upload, spare):
    """From now on an allocation fails if it takes the server `spare` bytes past this size."""
    with ThreadPoolExecutor(8) as pool:  # Threads reserve their stacks as they start.
        list(pool.map(lambda _: client.post("/classify", content=upload), range(64)))
    process = psutil.Process(server.process.pid)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + spare,) * 2)


def black_png(side):
    """Whole, and a few hundred kB however many pixels it has."""

    def chunk(kind, content):
        body = kind + content
        return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))

    packer, row = zlib.compressobj(), bytes(1 + side // 8)
    pixels = b"".join(packer.compress(row) for _ in range(side)) + packer.flush()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def test_past_the_default_limits_nothing_is_buffered_or_decoded(bundle_of, uploads):
    with running_server(bundle_of("dcl").folder) as server, connect(server) as client:
        capped(server, client, uploads[0], 120 * MIB)
        with begin_upload(server, 64 * MIB + 1) as declared:
            assert declared.recv(12) == b"HTTP/1.1 413"
        zipped = {"Content-Encoding": "gzip"}
        refusals = [
            client.post("/classify", content=black_png(16_000)),
            client.post("/classify", content=encoded(np.zeros((1, 70_000), np.uint8))),
            client.post("/classify", content=(bytes(MIB) for _ in range(300))),
            client.post("/classify", content=gzip.compress(bytes(200 * MIB), 1), headers=zipped),
        ]
        assert [(r.status_code, r.json()["code"]) for r in refusals] == [
            *[(413, "too_many_pixels")] * 2,
            *[(413, "too_large")] * 2,
        ]
        # The cap is real: an image that is legal, but does not fit under it, is told to come back.
        assert client.post("/classify", content=black_png(15_000)).status_code == 503
        assert client.post("/classify", content=uploads[0]).status_code == 200


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_the_defaults_fit_a_small_container(bundle_of, tmp_path, workers):
    """A folder stands in for its control group, so the memory is watched rather than capped."""
    quota = (300 + 400 * workers) * MIB
    (tmp_path / "memory.max").write_text(f"{quota}\n")
    images = {side: encoded(Image.new("RGB", (side, side)), compress_level=1) for side in SIDES}
    bodies = [images[2500]] * 8 + [images[5000]] * 6 + [images[9000], bytes(40 * MIB)]
    bodies += [bytes(12 * MIB)] * 40
    with (
        running_server(
            *(bundle_of("dcl").folder, "--workers", workers),
            module="tests.serve.processes.contained",
            environment={"GROUP": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)},
        ) as server,
        connect(server) as client,
        ThreadPoolExecutor(len(bodies)) as pool,
    ):

        def post(body):
            while (response := client.post("/classify", content=body)).status_code == 503:
                time.sleep(0.2)
            return response.json().get("code")

        posts, peak = [pool.submit(post, body) for body in bodies], 0
        while not all(post.done() for post in posts):
            peak = max(peak, server.resident_megabytes() * 1e6)
            time.sleep(0.01)
        batch = client.post("/classify/batch", files=files(images[9000], images[2500])).json()
    codes = [None] * 14 + ["too_large_to_decode", "too_large"] + ["not_an_image"] * 40
    assert [post.result() for post in posts] == codes
    assert [result.get("code") for result in batch["results"]] == ["too_large_to_decode", None]
    assert peak < quota


def test_large_images_at_once_take_the_memory_of_one(bundle_of, uploads):
    image = encoded(Image.new("RGB", (7400, 7400)), compress_level=1)  # 219 MB in Pillow
    with running_server(bundle_of("dcl").folder) as server, connect(server) as client:
        capped(server, client, uploads[0], 380 * MIB)
        with ThreadPoolExecutor(4) as pool:
            posts = [pool.submit(client.post, "/classify", content=image) for _ in range(4)]
        assert [post.result().status_code for post in posts] == [200] * 4
