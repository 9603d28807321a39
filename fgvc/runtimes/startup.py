"""The batch sizes that a GPU runtime prepares, and the check of what export did not run."""

from collections.abc import Sequence

import numpy as np

from fgvc.bundle.agreement import Outputs, require_agreement
from fgvc.bundle.probes import probe_images
from fgvc.runtimes import REFERENCE
from fgvc.runtimes.base import Runtime, RuntimeOptions, concatenate
from fgvc.runtimes.cpu import CpuRuntime
from fgvc.runtimes.regions import GraphAtRegions

# Odd, so that at every batch size the probes fall on different rows.
_PROBES = 5


def padded_sizes(max_batch: int) -> tuple[int, ...]:
    """1, 2, 4, 8, 10, 12, 14, 16, 20, ...: from 8 on, under a fifth of a batch is padding."""
    powers = [2**exponent for exponent in range(max_batch.bit_length())]
    steps = {*powers, *(power * n // 4 for power in powers if power >= 8 for n in (5, 6, 7))}
    return (*sorted(size for size in steps if size < max_batch), max_batch)


def check_against_fp32(runtime: Runtime, batch_sizes: Sequence[int]) -> None:
    """Refuse a runtime that, at any of these sizes, differs from the FP32 graph on the CPU."""
    file = runtime.file
    size = file.image_shape[0]
    probes = [probe_images(_PROBES, size, size, seed) for seed in range(len(file.graph.inputs))]
    if file.precision == "int8":
        # Export has measured what quantising costs, so only the engine is left to check.
        source, described, spared = file, "the CPU's result", {"embedding", "heatmap"}
    else:
        source = file.bundle.graph_file(file.graph_name, REFERENCE, "fp32")
        described, spared = "the FP32 graph", set()
    reference = CpuRuntime(source, RuntimeOptions()).run(*probes)

    order = np.arange(sum(batch_sizes) + _PROBES) % _PROBES
    batches = np.split(order, np.cumsum(batch_sizes))
    parts = [
        runtime.run(*([images[row] for row in batch] for images in probes)) for batch in batches
    ]
    at_regions = GraphAtRegions(source)

    def rerun(row: int, regions: Outputs) -> Outputs:
        return at_regions.run([images[order[row], None] for images in probes], regions)

    require_agreement(
        {name: values[order] for name, values in reference.items() if name not in spared},
        concatenate(parts),
        file.precision,
        f"{file.path.name} as {runtime} disagrees with {described}: {{}}. "
        "It will not be used. Choose another runtime or variant.",
        rerun if file.graph.zooms else None,
        file.graph.choices,
    )
