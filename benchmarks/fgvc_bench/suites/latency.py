"""Each runtime's time from pixels in host memory to logits there, beside PyTorch eager."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

import fgvc
from fgvc.bundle import Bundle
from fgvc.bundle.probes import probe_images
from fgvc.images.colour import Pixels
from fgvc_bench.harness.timing import interleave, percentiles
from fgvc_bench.models.subjects import Target
from fgvc_bench.report import Chart, Section
from fgvc_export.graph.modules import FromPixels, in_fp16
from fgvc_train.engine.device import Device, choose_device
from fgvc_train.run import Run

logger = logging.getLogger(__name__)

# Calls in a row, so that each model is timed with warm caches, as when it is served.
_BURST = 5


def measure_latency(
    run: Run, bundle: Bundle, targets: Sequence[Target], batches: Sequence[int], seconds: float
) -> Section:
    """`seconds` for each device and batch size."""
    config, rows = run.config, []
    quantiles: dict[str, list[float]] = {}
    images = probe_images(max(batches), config.size, config.size)
    for device in "cuda", "cpu":
        here = [
            target
            for target in targets
            if target.on_gpu == (device == "cuda") and target.suits(bundle)
        ]
        if not here:
            continue
        logger.info("Timing %s on %s", config.method, ", ".join(map(str, here)))
        eager = f"PyTorch eager {'fp32, CPU' if device == 'cpu' else 'fp16, GPU'}"
        with ExitStack() as stack:
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True))
            models: dict[str, Callable[[Pixels], object]] = {eager: _eager(run, device)}
            for target in here:
                classifier = fgvc.load(bundle.folder, max_batch=max(batches), **target._asdict())
                models[str(target)] = stack.enter_context(classifier).runtime.run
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
        title=f"Latency: {config.method}, {config.backbone} at {config.size} px",
        notes=[
            "One call at a time, from uint8 pixels in host memory to outputs there. Eager is the "
            "same stripped network in channels-last inference mode, with cuDNN's autotuning."
        ],
        rows=rows,
        chart=Chart(kind="distributions", x=f"ms for a batch of {min(batches)}"),
        quantiles=quantiles,
    )


def plain_module(run: Run, device: Device) -> torch.nn.Module:
    """The stripped network as PyTorch users would run it: channels-last, and on a GPU in FP16."""
    model = run.load_model()
    module: torch.nn.Module = FromPixels(model.normalise, model.deploy()).eval()
    module = in_fp16(module) if device.is_gpu else module
    module.to(device.place, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return module


def _eager(run: Run, device_name: str) -> Callable[[Pixels], object]:
    device = choose_device(device_name)
    module = plain_module(run, device)

    @torch.inference_mode()
    def call(pixels: Pixels) -> object:
        return module(torch.from_numpy(pixels).to(device.place))["logits"].cpu()

    return call
