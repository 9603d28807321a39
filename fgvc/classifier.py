"""A loaded bundle: images in, answers out."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from typing import Self, overload

import numpy as np

from fgvc.answers import DEFAULT_TOP_K, Answer, Row, Stage, answer, pair_answers
from fgvc.bundle import Bundle
from fgvc.cascade import is_sure, shrink
from fgvc.errors import BundleError
from fgvc.images import ImageSource, Picture, decode
from fgvc.machine import usable_cores
from fgvc.manifest import MAIN_GRAPH, PAIR_GRAPH, SMALL_GRAPH
from fgvc.runtimes import Runtime, open_runtime
from fgvc.runtimes.base import RuntimeOptions, rows


class Classifier:
    """Made by `fgvc.load`. Threads may share one."""

    def __init__(
        self, bundle: Bundle, runtime: str, variant: str, cascade: bool, options: RuntimeOptions
    ) -> None:
        self.name = bundle.name
        self.manifest = bundle.manifest
        self.cascade_threshold = self.manifest.cascade_threshold if cascade else None
        self.runtimes: dict[str, Runtime] = {}
        with ExitStack() as opened:
            for graph in self.manifest.graphs:
                if graph == SMALL_GRAPH and self.cascade_threshold is None:
                    continue
                # A paired graph is never quantised.
                wanted = "auto" if (graph, variant) == (PAIR_GRAPH, "int8") else variant
                self.runtimes[graph] = open_runtime(bundle, graph, runtime, wanted, options)
                opened.callback(self.runtimes[graph].close)
            self._opened = opened.pop_all()

    @property
    def runtime(self) -> Runtime:
        """The runtime of the single-image graph."""
        return self.runtimes[MAIN_GRAPH]

    @property
    def labels(self) -> tuple[str, ...]:
        return self.manifest.labels

    @overload
    def classify(self, images: ImageSource, top_k: int = ...) -> Answer: ...  # type: ignore[overload-overlap]
    @overload
    def classify(self, images: Iterable[ImageSource], top_k: int = ...) -> list[Answer]: ...
    def classify(
        self, images: ImageSource | Iterable[ImageSource], top_k: int = DEFAULT_TOP_K
    ) -> Answer | list[Answer]:
        """Classify a path, encoded bytes, a PIL image or a uint8 RGB array, or a list of them."""
        single = isinstance(images, str | bytes | bytearray | memoryview | np.ndarray)
        if single or not isinstance(images, Iterable):
            return self._answers([self._decode(images)], top_k)[0]  # type: ignore[arg-type]
        pictures = self._decode_ahead(images)  # type: ignore[arg-type]
        answers = []
        while batch := list(islice(pictures, self.runtime.max_batch)):
            answers += self._answers(batch, top_k)
        return answers

    def classify_pair(
        self, image: ImageSource, partner: ImageSource, top_k: int = DEFAULT_TOP_K
    ) -> list[Answer]:
        """Classify two images, each in the light of the other. Needs a paired graph."""
        if PAIR_GRAPH not in self.runtimes:
            raise BundleError(no_pair_graph(self.name, self.manifest.method))
        pictures = [self._decode(image), self._decode(partner)]
        (row,) = rows(self.runtimes[PAIR_GRAPH].run(*([p.pixels] for p in pictures)))
        return pair_answers(self.name, self.manifest, row, pictures, top_k)

    def close(self) -> None:
        """Free the GPU's memory now rather than at exit."""
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Classifier {self.name}: {self}>"

    def __str__(self) -> str:
        cascade = "" if self.cascade_threshold is None else ", as a cascade"
        return f"{len(self.labels)} classes, {self.runtime}{cascade}"

    def _decode(self, image: ImageSource) -> Picture:
        return decode(image, self.manifest.preprocessing.frame)

    def _decode_ahead(self, images: Iterable[ImageSource]) -> Iterator[Picture]:
        """Decodes two batches ahead of the model and no more, so memory stays flat."""
        pending: deque[Future[Picture]] = deque()
        with ThreadPoolExecutor(usable_cores()) as pool:
            for image in images:
                pending.append(pool.submit(self._decode, image))
                if len(pending) > 2 * self.runtime.max_batch:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _answers(self, pictures: list[Picture], top_k: int) -> list[Answer]:
        answers: dict[int, Answer] = {}

        def give(index: int, row: Row, stage: Stage) -> None:
            answers[index] = answer(self.name, self.manifest, row, pictures[index], top_k, stage)

        if self.cascade_threshold is not None:
            first = self.runtimes[SMALL_GRAPH]
            small = [shrink(picture.pixels, first.file.graph.size) for picture in pictures]
            for index, row in enumerate(rows(first.run(small))):
                if is_sure(row["logits"], self.cascade_threshold):
                    give(index, row, "small")
        if rest := [index for index in range(len(pictures)) if index not in answers]:
            outputs = self.runtime.run([pictures[index].pixels for index in rest])
            for index, row in zip(rest, rows(outputs), strict=True):
                give(index, row, "full")
        return [answers[index] for index in range(len(pictures))]


def no_pair_graph(name: str, method: str) -> str:
    return (
        f"The model '{name}' was trained with the method {method}, which has no paired graph. "
        "Classify each image alone, or train with --method pci."
    )


def load(
    bundle: str | os.PathLike[str],
    *,
    runtime: str = "auto",
    variant: str = "auto",
    cascade: bool = True,
    device: str = "auto",
    max_batch: int | None = None,
    threads: int | None = None,
) -> Classifier:
    """Open a bundle.

    Args:
        bundle: A folder that `fgvc-export` wrote.
        runtime: `tensorrt`, `cuda`, `torch` or `cpu`. `auto` takes the fastest that this machine
            has, but never `torch`, whose file is unpickled.
        variant: `fp32`, `fp16` or `int8`. `auto` takes the bundle's fastest for the runtime.
        cascade: Whether the bundle's first stage, if it has one, answers the easy photos.
        device: `cuda:N`, several as `cuda:0,1`, or `cpu`. `auto` is a GPU runtime's first GPU.
        max_batch: The most images that run at once: by default 32 on a GPU, and 4 or 1 on the CPU.
        threads: The cores that the `cpu` runtime uses: by default, all.
    """
    options = RuntimeOptions(device=device, max_batch=max_batch, threads=threads)
    return Classifier(Bundle.open(bundle), runtime, variant, cascade, options)
