"""A loaded bundle: images in, answers out."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Self, TypeGuard, TypeVar, overload

import numpy as np

from fgvc._support.machine import usable_cores
from fgvc._support.parallel import chunks, map_ahead
from fgvc.answers import DEFAULT_TOP_K, Answer, Reading, answer
from fgvc.bundle import Bundle
from fgvc.bundle.calibration import Judge, Vector
from fgvc.bundle.manifest import MAIN_GRAPH, PAIR_GRAPH, SMALL_GRAPH
from fgvc.cascade import Prepared, Route, Stage
from fgvc.errors import BundleError, ImageError
from fgvc.images.formats import ImageSource, too_large_for_memory
from fgvc.runtimes import Runtime, open_runtime
from fgvc.runtimes.base import RuntimeOptions, rows

T = TypeVar("T")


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
                # A paired graph has no INT8, and one graph may bear bf16 where another does not.
                has_it = any(v.name == variant for v in self.manifest.graphs[graph].variants)
                instead = "auto" if variant in ("auto", "int8") else "fp32"
                wanted = variant if has_it or graph == MAIN_GRAPH else instead
                self.runtimes[graph] = open_runtime(bundle, graph, runtime, wanted, options)
                opened.callback(self.runtimes[graph].close)
            judges = {g: Judge.of(bundle, g, r.file.precision) for g, r in self.runtimes.items()}
            self.route = Route(self.manifest, judges)
            self._opened = opened.pop_all()

    @property
    def runtime(self) -> Runtime:
        """The runtime of the single-image graph."""
        return self.runtimes[MAIN_GRAPH]

    @property
    def labels(self) -> tuple[str, ...]:
        return self.manifest.labels

    @overload
    def classify(self, images: ImageSource, top_k: int = ..., explain: bool = ...) -> Answer: ...  # type: ignore[overload-overlap]
    @overload
    def classify(
        self, images: Iterable[ImageSource], top_k: int = ..., explain: bool = ...
    ) -> list[Answer]: ...
    def classify(
        self,
        images: ImageSource | Iterable[ImageSource],
        top_k: int = DEFAULT_TOP_K,
        explain: bool = False,
    ) -> Answer | list[Answer]:
        """Classify a path, encoded bytes, a PIL image or a uint8 RGB array, or a list of them."""
        if _are_several(images):
            return list(map(_or_raise, self.classify_each(images, top_k, explain)))
        reading = self._read_one(images, self.route.stages)
        return answer(self.name, self.manifest, reading, top_k, explain)

    def classify_each(
        self, images: Iterable[ImageSource], top_k: int = DEFAULT_TOP_K, explain: bool = False
    ) -> Iterator[Answer | ImageError]:
        """In order and in flat memory. An image that cannot be read gives its error."""
        for reading in self._read_each(images, self.route.stages):
            if isinstance(reading, ImageError):
                yield reading
            else:
                yield answer(self.name, self.manifest, reading, top_k, explain)

    def classify_pair(
        self,
        image: ImageSource,
        partner: ImageSource,
        top_k: int = DEFAULT_TOP_K,
        explain: bool = False,
    ) -> list[Answer]:
        """Classify two images, each in the light of the other. Needs a paired graph."""
        if PAIR_GRAPH not in self.runtimes:
            raise BundleError(no_pair_graph(self.name, self.manifest.method))
        alone = [self._read_one(source, self.route.full_only) for source in (image, partner)]
        (row,) = rows(self.runtimes[PAIR_GRAPH].run(*([r.picture.pixels] for r in alone)))
        return self.route.pair_answers(self.name, alone, row, top_k, explain)

    def embed(self, images: ImageSource | Iterable[ImageSource]) -> Vector:
        """A unit vector [D], or for a list [N,D]. Always the full model's, never a cascade's."""
        if not _are_several(images):
            return self._read_one(images, self.route.full_only).embedding
        vectors = [_or_raise(r).embedding for r in self._read_each(images, self.route.full_only)]
        width = self.manifest.graphs[MAIN_GRAPH].outputs["embedding"]
        return np.array(vectors, np.float32).reshape(-1, *width)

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

    def _read_one(self, image: object, stages: Sequence[Stage]) -> Reading:
        return _or_raise(self._read([self._prepare(image)], stages)[0])

    def _read_each(
        self, images: Iterable[ImageSource], stages: Sequence[Stage]
    ) -> Iterator[Reading | ImageError]:
        # Several batches at a time, so that those which a first stage sends on still fill one.
        size, calls = len(stages) ** 2 * self.runtime.max_batch, self.runtime.concurrency
        cores = usable_cores()
        photos = map_ahead(self._prepare, images, cores, max(2 * size, cores))
        read = partial(self._read, stages=stages)
        return chain.from_iterable(map_ahead(read, chunks(photos, size), calls, calls))

    def _prepare(self, image: object) -> Prepared | ImageError:
        try:
            return self.route.prepare(image)  # type: ignore[arg-type]
        except ImageError as error:
            # Not the error itself, whose traceback would keep the image's pixels in memory.
            return ImageError(error.message, error.code)
        except MemoryError as error:
            return too_large_for_memory(image, error)

    def _read(
        self, photos: Sequence[Prepared | ImageError], stages: Sequence[Stage]
    ) -> list[Reading | ImageError]:
        results: dict[int, Reading | ImageError] = {
            index: photo for index, photo in enumerate(photos) if isinstance(photo, ImageError)
        }
        for stage in stages:
            if rest := {i: _or_raise(p) for i, p in enumerate(photos) if i not in results}:
                outputs = self.runtimes[stage.graph].run(
                    [photo.inputs[stage.graph] for photo in rest.values()]
                )
                for (index, photo), row in zip(rest.items(), rows(outputs), strict=True):
                    if reading := stage.read(row, photo.picture):
                        results[index] = reading
        return [results[index] for index in range(len(photos))]


def _are_several(images: object) -> TypeGuard[Iterable[ImageSource]]:
    is_one = isinstance(images, str | bytes | bytearray | memoryview | np.ndarray)
    return not is_one and isinstance(images, Iterable)


def _or_raise(result: T | ImageError) -> T:
    if isinstance(result, ImageError):
        raise result
    return result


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
    compile: bool = False,
) -> Classifier:
    """Open a bundle.

    Args:
        bundle: A folder that `fgvc-export` wrote.
        runtime: `tensorrt`, `torch`, `cuda`, `openvino` or `cpu`. `auto` takes the fastest that
            starts on this machine and passes its check.
        variant: `fp32`, `bf16`, `fp16` or `int8`. `auto` takes the bundle's fastest.
        cascade: Whether the bundle's first stage, if it has one, answers the easy photos.
        device: `cuda:N`, several as `cuda:0,1`, or `cpu`. `auto` is a GPU runtime's first GPU.
        max_batch: The most images that run at once: by default 32 on a GPU, and a few on the CPU.
        threads: The cores that a runtime on the CPU uses: by default, all.
        compile: Whether the `torch` runtime compiles faster kernels, as it does in `fgvc-serve`.
            The first time, that can take minutes.
    """
    options = RuntimeOptions(device=device, max_batch=max_batch, threads=threads, compile=compile)
    return Classifier(Bundle.open(bundle), runtime, variant, cascade, options)
