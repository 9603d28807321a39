"""Each runtime's time from pixels in host memory to logits there, compared with PyTorch."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
import torch
import torch._inductor.config

import fgvc
from fgvc.bundle import Bundle
from fgvc.bundle.manifest import MAIN_GRAPH, SMALL_GRAPH
from fgvc.bundle.probes import probe_images
from fgvc.images.colour import Pixels
from fgvc.runtimes.base import RuntimeOptions
from fgvc.runtimes.selection import open_runtime
from fgvc_bench.harness.stages import combined_rate
from fgvc_bench.harness.targets import Target
from fgvc_bench.harness.throughput import calls_per_second, sustained_rate
from fgvc_bench.harness.timing import interleave, percentiles
from fgvc_bench.models.untrained import with_assumption
from fgvc_bench.report.sections import Chart, Section, network_of
from fgvc_export.graph.modules import FromPixels, in_fp16
from fgvc_train.engine.device import Device, choose_device
from fgvc_train.first_stage import load_first_stage
from fgvc_train.run import Run

logger = logging.getLogger(__name__)

# Calls in a row, so that each model is timed with warm caches, as when it is served.
_BURST = 5


def measure_latency(
    run: Run, bundle: Bundle, targets: Sequence[Target], batches: Sequence[int], seconds: float
) -> list[Section]:
    """The runtimes against PyTorch eager, for `seconds` on each stage, device and batch size."""
    return [_latency(run, bundle, graph, targets, batches, seconds) for graph in _stages(bundle)]


def _stages(bundle: Bundle) -> dict[str, str]:
    """Graph -> what a report adds to name it."""
    if bundle.manifest.glances:
        return {SMALL_GRAPH: ", the glance", MAIN_GRAPH: ", the full model"}
    return {MAIN_GRAPH: ""}


def _latency(
    run: Run,
    bundle: Bundle,
    graph: str,
    targets: Sequence[Target],
    batches: Sequence[int],
    seconds: float,
) -> Section:
    config, size, rows = run.config, bundle.manifest.graphs[graph].size, []
    quantiles: dict[str, list[float]] = {}
    images = probe_images(max(batches), size, size)
    for device in "cuda", "cpu":
        here = [
            target
            for target in targets
            if target.on_gpu == (device == "cuda") and target.is_in(bundle, graph)
        ]
        if not here:
            continue
        logger.info("Timing %s on %s", config.method, ", ".join(map(str, here)))
        eager = f"PyTorch eager {'fp32, CPU' if device == 'cpu' else 'fp16, GPU'}"
        with ExitStack() as stack:
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True))
            models: dict[str, Callable[[Pixels], object]] = {eager: _eager(run, graph, device)}
            for target in here:
                loaded = open_runtime(
                    bundle, graph, *target, RuntimeOptions(max_batch=max(batches))
                )
                models[str(target)] = stack.enter_context(closing(loaded)).run
            for batch in batches:
                calls = {name: partial(model, images[:batch]) for name, model in models.items()}
                times = interleave(calls, seconds, _BURST)
                if batch == min(batches):
                    ranks = np.linspace(0, 1, 101)
                    quantiles |= {
                        n: (1000 * np.quantile(t, ranks)).tolist() for n, t in times.items()
                    }
                rows += [
                    {"Runtime": name, "Batch": batch, "Calls": len(values)}
                    | percentiles(values, 50, 95, 99)
                    | {
                        "Images/s": batch / float(values.mean()),
                        "Speed / eager": float(np.median(times[eager]) / np.median(values)),
                    }
                    for name, values in times.items()
                ]
    return Section(
        title=f"Latency: {config.method}, {config.backbone} at {size} px{_stages(bundle)[graph]}",
        notes=[
            "One call at a time, from uint8 pixels in host memory to outputs there. Eager is the "
            "same stripped network in channels-last inference mode, with cuDNN's autotuning."
        ],
        rows=rows,
        chart=Chart(kind="distributions", x=f"ms for a batch of {min(batches)}"),
        quantiles=quantiles,
    )


def compare_with_compiled(
    run: Run,
    bundle: Bundle,
    runtimes: Sequence[str],
    seconds: float,
    sent_on: float,
    device_name: str = "cuda",
) -> Section:
    """The runtimes against `torch.compile` of one pass of `run`, each figure for `seconds`.

    If the bundle zooms, `sent_on` % of the photos are taken to reach its full model.
    """
    device, manifest = choose_device(device_name), bundle.manifest
    batch = 32 if device.is_gpu else 2
    rows: list[dict[str, Any]] = []
    fell_back = False
    for name in runtimes:
        before, rates, times = _memory_in_use(device), {}, {}
        with fgvc.load(
            bundle.folder, runtime=name, device=device_name, max_batch=batch, compile=True
        ) as classifier:
            for graph, stage in _stages(bundle).items():
                loaded = classifier.runtimes[graph]
                size, precision = loaded.file.graph.size, loaded.file.precision
                fell_back |= bool(loaded.lacks) or (device.is_gpu and precision == "fp32")
                times[graph] = _median_ms(partial(loaded.run, probe_images(1, size, size)), seconds)
                rates[graph] = sustained_rate(loaded, seconds)
                rows.append(_row(f"fgvc: {loaded}{stage}", times[graph], rates[graph]))
            for percent in dict.fromkeys((100, sent_on)) if manifest.glances else ():
                uses = {SMALL_GRAPH: 1, MAIN_GRAPH: percent / 100}
                mean = sum(count * times[graph] for graph, count in uses.items())
                engine = f"fgvc: {loaded}, both with {percent:g} % sent on"
                rows.append(_row(engine, mean, combined_rate(rates, uses)))
            rows[-1]["GPU MiB"] = _memory_in_use(device) - before
    images = probe_images(batch, run.config.size, run.config.size)
    logger.info("Compiling the peer")
    options: dict[str, Any] = {"triton.cudagraphs": device.is_gpu}
    module = torch.compile(_plain_module(run, MAIN_GRAPH, device), dynamic=False, options=options)

    @torch.no_grad()
    def call(pixels: torch.Tensor) -> object:
        return module(pixels)["logits"].cpu()

    one, full = (partial(call, torch.from_numpy(x).to(device.place)) for x in (images[:1], images))
    # Among the options, freezing would come after tracing has made the weights inputs.
    with torch._inductor.config.patch(freezing=True):
        for warm_up in (one, full) * 3:  # It compiles, warms up and captures.
            warm_up()
        peer, lone = batch * calls_per_second(full, seconds), _median_ms(one, seconds)
    rows.append(_row(f"PyTorch compiled, one pass at {run.config.size} px", lone, peer))
    notes = [
        f"Rates are sustained, in batches of {batch}. fgvc's figures include the copies from and "
        "to the host. The peer's input is on the device already, its weights are frozen, and on a "
        "GPU it replays a CUDA graph. GPU memory leaves out the CUDA context."
    ]
    if manifest.glances:
        notes.append(
            "Each stage is timed alone, and the rows for both are computed from those times. "
            "They leave out the host's work of cutting the zoom."
        )
    section = Section(
        title=f"Beside compiled PyTorch: {manifest.method}, {network_of(manifest)}",
        notes=notes,
        rows=[row | {"% of compiled": 100 * row["Images/s"] / peer} for row in rows],
        verdict="failed, as a runtime fell back to a slower path" if fell_back else None,
    )
    return with_assumption(section, bundle, sent_on)


def _row(engine: str, milliseconds: float, rate: float) -> dict[str, Any]:
    return {"Engine": engine, "ms at batch 1": milliseconds, "Images/s": rate}


def _plain_module(run: Run, graph: str, device: Device) -> torch.nn.Module:
    """The stripped network as PyTorch users would run it: channels-last, and on a GPU in FP16."""
    model = run.load_model()
    model = load_first_stage(run, model) if graph == SMALL_GRAPH else model
    module: torch.nn.Module = FromPixels(model.normalise, model.deploy()).eval()
    module = in_fp16(module) if device.is_gpu else module
    module.to(device.place, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return module


def _eager(run: Run, graph: str, device_name: str) -> Callable[[Pixels], object]:
    device = choose_device(device_name)
    module = _plain_module(run, graph, device)

    @torch.inference_mode()
    def call(pixels: Pixels) -> object:
        return module(torch.from_numpy(pixels).to(device.place))["logits"].cpu()

    return call


def _median_ms(call: Callable[[], object], seconds: float) -> float:
    return 1000 * float(np.median(interleave({"": call}, seconds)[""]))


def _memory_in_use(device: Device) -> int:
    """MiB, by all processes."""
    free, total = torch.cuda.mem_get_info(device.place) if device.is_gpu else (0, 0)
    return (total - free) >> 20
