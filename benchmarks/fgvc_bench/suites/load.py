"""The server under load, beside the bare model and bare decoding on the same cores."""

import json
import logging
from collections.abc import Mapping, Sequence
from statistics import median

import fgvc
from fgvc._support.machine import usable_cores
from fgvc.bundle import Bundle
from fgvc.bundle.manifest import MAIN_GRAPH, SMALL_GRAPH
from fgvc.classifier import Classifier
from fgvc_bench.harness.client import (
    client_processes,
    fetch,
    generate_arrivals,
    generate_load,
    process_pool,
)
from fgvc_bench.harness.serving import running_server
from fgvc_bench.harness.stages import combined_rate, inputs_by_graph
from fgvc_bench.harness.throughput import decoding_rate, sustained_rate
from fgvc_bench.harness.timing import percentiles
from fgvc_bench.models import simulated_gpu
from fgvc_bench.report.sections import Chart, Section, network_of

logger = logging.getLogger(__name__)

# Of the rate at saturation.
_ARRIVAL_SHARES = (0.25, 0.5, 0.75, 0.9)


def measure_load(
    bundle: Bundle,
    runtime: str,
    bodies: Sequence[bytes],
    worker_counts: Sequence[int | None],
    seconds: float,
    rounds: int,
) -> list[Section]:
    """For each number of workers: `rounds` times the bare model and then the server, saturated."""
    cores, manifest = usable_cores(), bundle.manifest
    clients, rows, arrivals = client_processes(), [], []
    with process_pool(cores) as pool:
        decoding = decoding_rate(pool, bodies, manifest, min(seconds, 2))
        for workers in worker_counts:
            flags = ["--runtime", runtime, *(["--workers", workers] if workers else [])]
            with running_server(bundle.folder, *flags) as server:
                card = json.loads(fetch(server.url, "/models")[1])["models"][0]
                logger.info("Loading %d worker(s) on %s", server.workers, card["runtime"])
                connections = 4 * max(card["max_batch"], 2)
                with fgvc.load(
                    bundle.folder, runtime=card["runtime"], variant=card["variant"], compile=True
                ) as bare:
                    inputs = inputs_by_graph(bare, bodies)
                    uses = {graph: len(pixels) / len(bodies) for graph, pixels in inputs.items()}
                    results = [
                        (
                            _bare_rate(bare, uses, seconds if card["device"] == "cpu" else 1),
                            generate_load(pool, clients, server.url, bodies, connections, seconds),
                        )
                        for _ in range(rounds)
                    ]
                resident = server.resident_megabytes()
                saturated = median(traffic.per_second for _, traffic in results)
                for share in _ARRIVAL_SHARES:
                    rate = share * saturated
                    traffic = generate_arrivals(pool, clients, server.url, bodies, rate, seconds)
                    arrivals.append(
                        {"Workers": server.workers, "Requests/s": traffic.per_second}
                        | percentiles(traffic.latencies, 50, 99)
                        | {"Failed": traffic.failures}
                    )
            shares = [traffic.per_second / min(bare, decoding) for bare, traffic in results]
            latencies = [latency for _, traffic in results for latency in traffic.latencies]
            rows.append(
                {
                    "Runtime": f"{card['runtime']} {card['variant']}"
                    + ("" if card["cascade_threshold"] is None else ", cascade"),
                    "Workers": server.workers,
                    "Connections": connections,
                    "Requests/s": saturated,
                    **percentiles(latencies, 50, 99),
                    "Failed": sum(traffic.failures for _, traffic in results),
                    "Full model %": 100 * uses.get(MAIN_GRAPH, 0),
                    "Bare model/s": median(bare for bare, _ in results),
                    "Decoding/s": decoding,
                    "% of the slower": 100 * median(shares),
                    "Lowest %": 100 * min(shares),
                    "Start-up s": server.start_up,
                    "Resident MB": resident,
                }
            )
    kilobytes = sum(map(len, bodies)) / len(bodies) / 1000
    saturation = Section(
        title=f"Load: {manifest.method}, {network_of(manifest)}",
        notes=[
            f"{len(bodies)} uploads of {kilobytes:.0f} kB on average, as raw bodies over loopback. "
            f"The median of {rounds} round(s) of {seconds:g} s, alternating with the bare model. "
            "That is each stage's runtime in full batches, as often as these uploads need it. "
            f"The load generator's {clients} process(es) share the server's {cores} cores."
        ],
        rows=rows,
    )
    at_rates = Section(
        title="Throughput against latency",
        notes=["Requests arrive at random times, at a fixed mean rate, whatever the server does."],
        rows=arrivals,
        chart=Chart(kind="lines", x="Requests/s", y="p99 ms", label="Workers"),
    )
    return [saturation, at_rates]


def _bare_rate(classifier: Classifier, uses: Mapping[str, float], seconds: float) -> float:
    each = seconds / len(uses)
    return combined_rate({g: sustained_rate(classifier.runtimes[g], each) for g in uses}, uses)


def measure_simulated_gpu(
    bundle: Bundle, bodies: Sequence[bytes], worker_counts: Sequence[int], seconds: float
) -> Section:
    """`bundle` gives only the shapes, because a simulated GPU takes its model's place."""
    batch, manifest, rows = simulated_gpu.MAX_BATCH, bundle.manifest, []
    graphs = [MAIN_GRAPH, *[SMALL_GRAPH] * manifest.glances]
    device = batch / sum(simulated_gpu.duration(manifest, graph, batch) for graph in graphs)
    with process_pool(usable_cores()) as pool:
        decoding = decoding_rate(pool, bodies, manifest, min(seconds, 2))
        for workers in worker_counts:
            with running_server(bundle.folder, workers, module=simulated_gpu.__name__) as server:
                load = pool, client_processes(), server.url, bodies, 4 * batch, seconds
                rate = generate_load(*load).per_second
            share = 100 * rate / min(device, decoding)
            rows.append({"Workers": workers, "Requests/s": rate, "% of the slower": share})
    note = (
        f"No GPU ran. The stand-in could take {device:,.0f} images/s, and the {usable_cores()} "
        f"cores decode {decoding:,.0f}/s when they do nothing else. The load generator shares them."
    )
    note += manifest.glances * " Each photo takes one glance, and then the full model."
    return Section(title="Feeding a model that only waits", notes=[note], rows=rows)
