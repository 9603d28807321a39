"""A server whose model only sleeps, like a GPU, to show how many `--workers` keep one busy.

python -m fgvc_bench.models.simulated_gpu BUNDLE WORKERS --port PORT
"""

import sys
import threading
import time
from collections.abc import Sequence

import numpy as np

import fgvc
from fgvc.bundle import GraphFile
from fgvc.bundle.agreement import Outputs
from fgvc.bundle.manifest import MAIN_GRAPH
from fgvc.runtimes.base import Images, Runtime, RuntimeOptions

SECONDS_PER_BATCH, SECONDS_PER_IMAGE = 1e-3, 2e-4
MAX_BATCH = 32


class SimulatedGpu(Runtime):
    name = "waiting"
    max_batch, concurrency = MAX_BATCH, 2

    def __init__(self, file: GraphFile) -> None:
        super().__init__(file, RuntimeOptions())
        self._device = threading.Lock()

    def _run(self, inputs: Sequence[Images]) -> Outputs:
        count = len(np.stack(list(inputs[0])))  # as into pinned memory
        with self._device:
            time.sleep(SECONDS_PER_BATCH + count * SECONDS_PER_IMAGE)
        shapes = self.file.graph.outputs
        return {name: np.zeros((count, *shape), np.float32) for name, shape in shapes.items()}


if __name__ == "__main__":
    from fgvc_serve.processes.server import serve
    from fgvc_serve.settings import Settings

    bundle, workers, _, port = sys.argv[1:]
    classifier = fgvc.load(bundle, runtime="cpu", cascade=False)
    classifier.runtimes[MAIN_GRAPH] = SimulatedGpu(classifier.runtime.file)
    serve({"waiting": lambda: classifier}, ("127.0.0.1", int(port)), int(workers), Settings())
