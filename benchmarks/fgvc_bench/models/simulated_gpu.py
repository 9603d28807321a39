"""A server whose model only sleeps, like a GPU, to show how many `--workers` keep one busy.

python -m fgvc_bench.models.simulated_gpu BUNDLE WORKERS --port PORT
"""

import sys
import threading
import time
from collections.abc import Sequence

import numpy as np

import fgvc
from fgvc.bundle.agreement import Outputs
from fgvc.bundle.manifest import MAIN_GRAPH, Manifest
from fgvc.runtimes.base import Images, Runtime, RuntimeOptions

SECONDS_PER_BATCH, SECONDS_PER_IMAGE = 1e-3, 2e-4
MAX_BATCH = 32
_DEVICE = threading.Lock()


def duration(manifest: Manifest, graph: str, count: int) -> float:
    """The seconds for a batch. A glance's share of an image's time is its share of the pixels."""
    share = (manifest.graphs[graph].size / manifest.graphs[MAIN_GRAPH].size) ** 2
    return SECONDS_PER_BATCH + count * share * SECONDS_PER_IMAGE


class SimulatedGpu(Runtime):
    name = "waiting"
    max_batch, concurrency = MAX_BATCH, 2

    def _run(self, inputs: Sequence[Images]) -> Outputs:
        count = len(np.stack(list(inputs[0])))  # as into pinned memory
        with _DEVICE:
            time.sleep(duration(self.file.bundle.manifest, self.file.graph_name, count))
        shapes = self.file.graph.outputs
        # To a glance, these mean a subject that fills the photo.
        return {name: np.ones((count, *shape), np.float32) for name, shape in shapes.items()}


if __name__ == "__main__":
    from fgvc_serve.processes.server import serve
    from fgvc_serve.settings import Settings

    bundle, workers, _, port = sys.argv[1:]
    classifier = fgvc.load(bundle, runtime="cpu", cascade=False)
    for graph, runtime in classifier.runtimes.items():
        classifier.runtimes[graph] = SimulatedGpu(runtime.file, RuntimeOptions())
    serve({"waiting": lambda: classifier}, ("127.0.0.1", int(port)), int(workers), Settings())
