"""A loaded bundle: images in, answers out."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Self, overload

import numpy as np

from fgvc.answers import DEFAULT_TOP_K, Answer, answer, pair_answers
from fgvc.bundle import Bundle
from fgvc.cascade import Prepared, Route
from fgvc.errors import BundleError
from fgvc.images import ImageSource
from fgvc.machine import usable_cores
from fgvc.manifest import MAIN_GRAPH, PAIR_GRAPH, SMALL_GRAPH, is_quantised
from fgvc.parallel import chunks, map_ahead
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
        self._route = Route(self.manifest, self.cascade_threshold)
        self.runtimes: dict[str, Runtime] = {}
        with ExitStack() as opened:
            for graph in self.manifest.graphs:
                if graph == SMALL_GRAPH and self.cascade_threshold is None:
                    continue
                wanted = "auto" if variant == "int8" and not is_quantised(graph) else variant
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
            return self._answers([self._route.prepare(images)], top_k)[0]  # type: ignore[arg-type]
        # Several batches at a time, so that those which a first stage sends on still fill one.
        size, calls = (
            len(self._route.stages) ** 2 * self.runtime.max_batch,
            self.runtime.concurrency,
        )
        photos = map_ahead(self._route.prepare, images, usable_cores(), 2 * size)  # type: ignore[arg-type]
        batches = map_ahead(partial(self._answers, top_k=top_k), chunks(photos, size), calls, calls)
        return list(chain.from_iterable(batches))

    def classify_pair(
        self, image: ImageSource, partner: ImageSource, top_k: int = DEFAULT_TOP_K
    ) -> list[Answer]:
        """Classify two images, each in the light of the other. Needs a paired graph."""
        if PAIR_GRAPH not in self.runtimes:
            raise BundleError(no_pair_graph(self.name, self.manifest.method))
        pictures = [self._route.prepare(source).picture for source in (image, partner)]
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

    def _answers(self, photos: list[Prepared], top_k: int) -> list[Answer]:
        answers: dict[int, Answer] = {}
        for stage in self._route.stages:
            if rest := [index for index in range(len(photos)) if index not in answers]:
                images = [photos[index].inputs[stage.graph] for index in rest]
                outputs = self.runtimes[stage.graph].run(images)
                for index, row in zip(rest, rows(outputs), strict=True):
                    if stage.accepts(row):
                        picture = photos[index].picture
                        answers[index] = answer(
                            self.name, self.manifest, row, picture, top_k, stage.name
                        )
        return [answers[index] for index in range(len(photos))]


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
        max_batch: The most images that run at once: by default 32 on a GPU, and a few on the CPU.
        threads: The cores that the `cpu` runtime uses: by default, all.
    """
    options = RuntimeOptions(device=device, max_batch=max_batch, threads=threads)
    return Classifier(Bundle.open(bundle), runtime, variant, cascade, options)
