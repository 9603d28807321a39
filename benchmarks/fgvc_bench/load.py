"""The server under load, beside the bare model and bare decoding on the same cores."""

import json
import logging
from collections.abc import Sequence
from math import ceil
from pathlib import Path
from statistics import median
from typing import Any
from urllib.request import ProxyHandler, build_opener

import simplejpeg

from fgvc.bundle import Bundle
from fgvc.machine import usable_cores
from fgvc.probes import probe_images
from fgvc_bench.ceilings import bare_model, decoding_rate
from fgvc_bench.client import generate_load, process_pool
from fgvc_bench.report import Section
from fgvc_bench.serving import running_server
from fgvc_bench.timing import percentiles
from fgvc_train.data import find_photos
from fgvc_train.data.screening import screen
from fgvc_train.errors import DataError

logger = logging.getLogger(__name__)

UPLOADS = 64
_CORES_PER_CLIENT = 6


def generated_uploads() -> list[bytes]:
    """JPEGs of the size of a typical CUB photo."""
    return [
        simplejpeg.encode_jpeg(image, 90, colorsubsampling="420")
        for image in probe_images(UPLOADS, 500, 375)
    ]


def uploads_from(data: Path) -> list[bytes]:
    found = find_photos(data)
    spread = found.photos[:: max(1, ceil(len(found.photos) / UPLOADS))]
    if readable := screen(found.holding(spread)).photos:
        return [(found.root / photo.path).read_bytes() for photo in readable]
    raise DataError(f"{data} has no readable photos in class folders.")


def measure_load(
    bundle: Bundle,
    runtime: str,
    bodies: Sequence[bytes],
    worker_counts: Sequence[int | None],
    seconds: float,
    rounds: int,
) -> Section:
    """For each number of workers: `rounds` times the bare model and then the server, saturated."""
    cores, manifest = usable_cores(), bundle.manifest
    clients, rows = ceil(cores / _CORES_PER_CLIENT), []
    with process_pool(cores) as pool:
        decoding_rate(pool, bodies, manifest.preprocessing, 0.5)  # starts the processes
        decoding = decoding_rate(pool, bodies, manifest.preprocessing, min(seconds, 2))
        for workers in worker_counts:
            flags = ["--runtime", runtime, *(["--workers", workers] if workers else [])]
            with running_server(bundle.folder, *flags) as server:
                card = _default_model(server.url)
                logger.info("Loading %d worker(s) on %s", server.workers, card["runtime"])
                connections = 4 * card["max_batch"]
                with bare_model(bundle, card["runtime"], card["variant"]) as bare_rate:
                    results = [
                        (
                            bare_rate(seconds if card["runtime"] == "cpu" else 1),
                            generate_load(pool, clients, server.url, bodies, connections, seconds),
                        )
                        for _ in range(rounds)
                    ]
                alone = generate_load(pool, 1, server.url, bodies, 1, seconds / 2)
            shares = [traffic.per_second / min(bare, decoding) for bare, traffic in results]
            latencies = [latency for _, traffic in results for latency in traffic.latencies]
            rows.append(
                {
                    "Runtime": f"{card['runtime']} {card['variant']}",
                    "Workers": server.workers,
                    "Connections": connections,
                    "Requests/s": median(traffic.per_second for _, traffic in results),
                    **percentiles(latencies, 50, 99),
                    "Failed": alone.failures + sum(traffic.failures for _, traffic in results),
                    "Bare model/s": median(bare for bare, _ in results),
                    "Decoding/s": decoding,
                    "% of the slower": 100 * median(shares),
                    "Lowest %": 100 * min(shares),
                    "Alone, p50 ms": 1000 * median(alone.latencies),
                }
            )
    kilobytes = sum(map(len, bodies)) / len(bodies) / 1000
    return Section(
        title=f"Load: {manifest.method}, {manifest.backbone} at {manifest.preprocessing.size} px",
        notes=[
            f"{len(bodies)} uploads of {kilobytes:.0f} kB on average, as raw bodies over loopback. "
            f"The median of {rounds} round(s) of {seconds:g} s, alternating with the bare model. "
            f"The load generator's {clients} process(es) share the server's {cores} cores. "
            '"Alone" is one request at a time.'
        ],
        rows=rows,
    )


def _default_model(url: str) -> dict[str, Any]:
    with build_opener(ProxyHandler({})).open(f"{url}/models") as response:
        card: dict[str, Any] = json.load(response)["models"][0]
    return card
