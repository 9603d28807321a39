"""The interface of a runtime: uint8 images in, named arrays out."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fgvc.bundle import GraphFile
from fgvc.bundle.agreement import Outputs
from fgvc.errors import FgvcError, RuntimeUnavailableError
from fgvc.images.colour import Pixels

# [N,S,S,3], or N separate [S,S,3] images, which a runtime copies straight to where it needs them.
Images = Pixels | Sequence[Pixels]

LARGEST_BATCH = 1024


@dataclass(frozen=True)
class RuntimeOptions:
    device: str = "auto"
    max_batch: int | None = None
    threads: int | None = None
    # Whether to spend minutes at the first start on faster kernels.
    compile: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+(,\d+)*)?", self.device):
            raise FgvcError(
                f"There is no device '{self.device}'. Use auto, cpu, cuda, cuda:N or cuda:N,M."
            )
        if self.max_batch is not None and not 1 <= self.max_batch <= LARGEST_BATCH:
            raise FgvcError(f"max_batch must be 1 to {LARGEST_BATCH}, not {self.max_batch}.")
        if self.threads is not None and self.threads < 1:
            raise FgvcError(f"threads must be at least 1, not {self.threads}.")

    @property
    def gpu_index(self) -> int:
        if self.device == "cpu":
            raise RuntimeUnavailableError(
                "This runtime needs a GPU, but the device is cpu. Use the cpu runtime."
            )
        return int(self.per_device()[0].device.partition(":")[2] or 0)

    def per_device(self) -> list["RuntimeOptions"]:
        kind, colon, numbers = self.device.partition(":")
        return [replace(self, device=kind + colon + n) for n in dict.fromkeys(numbers.split(","))]


class Runtime(ABC):
    """Runs one graph. Threads may call `run` at once."""

    name: str
    device: str = "cpu"
    # On the CPU, larger batches add waiting and no throughput.
    max_batch: int = 4
    # How many calls at once keep the device busy.
    concurrency: int = 1
    # A speed-up that failed at the start, and was left out.
    lacks: str | None = None

    def __init__(self, file: GraphFile, options: RuntimeOptions) -> None:
        self.file = file
        self.max_batch = options.max_batch or self.max_batch
        self._closed = False

    @abstractmethod
    def _run(self, inputs: Sequence[Images]) -> Outputs:
        """Compute 1 to `max_batch` rows. The arrays that it returns belong to the caller."""

    def run(self, *inputs: Images) -> Outputs:
        """Compute any number of rows, given one batch of images for each input of the graph."""
        self._check(inputs)
        count = len(inputs[0])
        if count <= self.max_batch:
            return self._run(inputs)
        parts = [
            self._run([images[start : start + self.max_batch] for images in inputs])
            for start in range(0, count, self.max_batch)
        ]
        return concatenate(parts)

    def close(self) -> None:
        self._closed = True

    def __str__(self) -> str:
        without = f", without {self.lacks}" if self.lacks else ""
        return f"{self.file.precision} on the {self.name} runtime ({self.device}){without}"

    def _require_open(self) -> None:
        if self._closed:
            raise FgvcError("This model has been closed. Load it again.")

    def _check(self, inputs: Sequence[Images]) -> None:
        self._require_open()
        names, shape = self.file.graph.inputs, self.file.image_shape
        counts = [len(images) for images in inputs]
        if len(counts) != len(names) or len(set(counts)) != 1 or counts[0] == 0:
            raise ValueError(f"Expected equal, non-empty batches for {names}, got sizes {counts}.")
        for name, images in zip(names, inputs, strict=True):
            for image in images:
                if image.shape != shape or image.dtype != np.uint8:
                    raise ValueError(
                        f"'{name}' takes uint8 images of shape {shape}, "
                        f"not {image.dtype} of shape {image.shape}."
                    )


def require_cpu(runtime: str, options: RuntimeOptions) -> None:
    if options.device.startswith("cuda"):
        raise RuntimeUnavailableError(
            f"The {runtime} runtime cannot run on {options.device}. Use the cuda runtime."
        )


def concatenate(parts: Sequence[Outputs]) -> Outputs:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def rows(outputs: Outputs) -> Iterator[Outputs]:
    """A batch's outputs, one image at a time."""
    for values in zip(*outputs.values(), strict=True):
        yield dict(zip(outputs, values, strict=True))
