"""What `fgvc-serve` runs a model on, beside the same network under `torch.compile`."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch._inductor.config

import fgvc
from fgvc.bundle import Bundle
from fgvc.bundle.probes import probe_images
from fgvc_bench.harness.ceilings import calls_per_second, sustained_rate
from fgvc_bench.harness.timing import interleave
from fgvc_bench.report import Section
from fgvc_bench.suites.latency import plain_module
from fgvc_train.engine.device import Device, choose_device
from fgvc_train.run import Run

logger = logging.getLogger(__name__)


def race_compiled(
    run: Run, bundle: Bundle, runtimes: Sequence[str], seconds: float, device_name: str = "cuda"
) -> Section:
    """`seconds` for each figure."""
    device, config = choose_device(device_name), run.config
    batch = 32 if device.is_gpu else 2
    images = probe_images(batch, config.size, config.size)
    rows: list[dict[str, Any]] = []
    fell_back = False
    for name in runtimes:
        before = _memory_in_use(device)
        with fgvc.load(
            bundle.folder, runtime=name, device=device_name, max_batch=batch, compile=True
        ) as classifier:
            loaded = classifier.runtime
            fell_back |= bool(loaded.lacks) or (device.is_gpu and loaded.file.precision == "fp32")
            rows.append(
                {
                    "Engine": f"fgvc: {loaded}",
                    "ms at batch 1": _median_ms(partial(loaded.run, images[:1]), seconds),
                    "Images/s": sustained_rate(loaded, seconds),
                    "GPU MiB": _memory_in_use(device) - before,
                }
            )
    logger.info("Compiling the peer")
    options: dict[str, Any] = {"triton.cudagraphs": device.is_gpu}
    module = torch.compile(plain_module(run, device), dynamic=False, options=options)

    @torch.no_grad()
    def call(pixels: torch.Tensor) -> object:
        return module(pixels)["logits"].cpu()

    one, full = (partial(call, torch.from_numpy(x).to(device.place)) for x in (images[:1], images))
    # Among the options, freezing would come after tracing has made the weights inputs.
    with torch._inductor.config.patch(freezing=True):
        for warm_up in (one, full) * 3:  # It compiles, warms up and captures.
            warm_up()
        peer, lone = batch * calls_per_second(full, seconds), _median_ms(one, seconds)
    rows.append({"Engine": "PyTorch compiled", "ms at batch 1": lone, "Images/s": peer})
    return Section(
        title=f"Beside compiled PyTorch: {config.method}, {config.backbone} at {config.size} px",
        notes=[
            f"Rates are sustained, in batches of {batch}. fgvc's figures include the copies from "
            "and to the host. The peer's input is on the device already, its weights are frozen, "
            "and on a GPU it replays a CUDA graph. GPU memory leaves out the CUDA context."
        ],
        rows=[row | {"% of compiled": 100 * row["Images/s"] / peer} for row in rows],
        verdict="failed, as a runtime fell back to a slower path" if fell_back else None,
    )


def _median_ms(call: Callable[[], object], seconds: float) -> float:
    return 1000 * float(np.median(interleave({"": call}, seconds)[""]))


def _memory_in_use(device: Device) -> int:
    """MiB, by all processes."""
    free, total = torch.cuda.mem_get_info(device.place) if device.is_gpu else (0, 0)
    return (total - free) >> 20
