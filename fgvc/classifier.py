"""A loaded bundle: images in, answers out."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, groupby, islice
from typing import Any, NamedTuple, Self, TypeGuard, TypeVar, cast, overload

import numpy as np
from PIL import Image

from fgvc._support.machine import usable_cores
from fgvc._support.parallel import chunks, map_ahead
from fgvc.answers import DEFAULT_TOP_K, Answer, Row, StageResult, answer
from fgvc.bundle import Bundle
from fgvc.bundle.calibration import Calibrator, Vector
from fgvc.bundle.manifest import MAIN_GRAPH, PAIR_GRAPH, SMALL_GRAPH
from fgvc.cascade import Call, Route, Step
from fgvc.errors import BundleError, ImageError
from fgvc.images.formats import ImageSource, too_large_for_memory
from fgvc.images.framing import Box
from fgvc.runtimes.base import Runtime, RuntimeOptions, rows
from fgvc.runtimes.selection import open_runtime

T = TypeVar("T")

_PORTION_BYTES = 400 * 2**20


class _Pending(NamedTuple):
    image: ImageSource
    step: Step


class _Ready(NamedTuple):
    image: ImageSource
    call: Call


class Classifier:
    """Made by `fgvc.load`. Threads may share one."""

    def __init__(
        self,
        bundle: Bundle,
        runtime: str | Sequence[str],
        variant: str,
        cascade: bool,
        options: RuntimeOptions,
    ) -> None:
        self.name = bundle.name
        self.manifest = bundle.manifest
        self._cascade = cascade
        self.runtimes: dict[str, Runtime] = {}
        with ExitStack() as opened:
            for graph in sorted(self.manifest.graphs, key=lambda graph: graph != MAIN_GRAPH):
                if graph == SMALL_GRAPH and not self._needs_first_stage:
                    continue
                # A paired graph has no INT8, and one graph may have bf16 where another does not.
                has_it = any(v.name == variant for v in self.manifest.graphs[graph].variants)
                instead = "auto" if variant in ("auto", "int8") else "fp32"
                wanted = variant if has_it or graph == MAIN_GRAPH else instead
                self.runtimes[graph] = open_runtime(bundle, graph, runtime, wanted, options)
                opened.callback(self.runtimes[graph].close)
            calibrators = {
                graph: Calibrator.of(bundle, graph, runtime.file.precision)
                for graph, runtime in self.runtimes.items()
            }
            self.route = Route(self.manifest, calibrators, self.cascade_threshold)
            self._opened = opened.pop_all()

    @property
    def runtime(self) -> Runtime:
        """The runtime of the single-image graph."""
        return self.runtimes[MAIN_GRAPH]

    @property
    def cascade_threshold(self) -> float | None:
        return self.manifest.threshold(self.runtime.file.precision) if self._cascade else None

    @property
    def _needs_first_stage(self) -> bool:
        return self.cascade_threshold is not None or self.manifest.glances

    @property
    def labels(self) -> tuple[str, ...]:
        return self.manifest.labels

    @overload
    def classify(  # type: ignore[overload-overlap]
        self,
        images: ImageSource,
        top_k: int = ...,
        explain: bool = ...,
        box: Sequence[float] | None = ...,
    ) -> Answer: ...
    @overload
    def classify(
        self,
        images: Iterable[ImageSource],
        top_k: int = ...,
        explain: bool = ...,
        box: Sequence[float] | None = ...,
    ) -> list[Answer]: ...
    def classify(
        self,
        images: ImageSource | Iterable[ImageSource],
        top_k: int = DEFAULT_TOP_K,
        explain: bool = False,
        box: Sequence[float] | None = None,
    ) -> Answer | list[Answer]:
        """Classify a path, encoded bytes, a PIL image or a uint8 RGB array, or a list of them.

        `box` is x1, y1, x2, y2 in pixels of the upright image. Only that part is classified.
        """
        if _are_several(images):
            return list(map(_or_raise, self.classify_each(images, top_k, explain, box)))
        result = self._result(images, self.route, box)
        return answer(self.name, self.manifest, result, top_k, explain)

    def classify_each(
        self,
        images: Iterable[ImageSource],
        top_k: int = DEFAULT_TOP_K,
        explain: bool = False,
        box: Sequence[float] | None = None,
    ) -> Iterator[Answer | ImageError]:
        """In order and in flat memory. An image that cannot be read gives its error."""
        for result in self.results(images, self.route, box):
            if isinstance(result, ImageError):
                yield result
            else:
                yield answer(self.name, self.manifest, result, top_k, explain)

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
        alone = [self._result(source, self.route.full_only) for source in (image, partner)]
        (row,) = rows(self.runtimes[PAIR_GRAPH].run(*([r.picture.pixels] for r in alone)))
        return self.route.pair_answers(self.name, alone, row, top_k, explain)

    def embed(
        self, images: ImageSource | Iterable[ImageSource], box: Sequence[float] | None = None
    ) -> Vector:
        """A unit vector [D], or for a list [N,D]. Always the full model's, never a cascade's."""
        if not _are_several(images):
            return self._result(images, self.route.full_only, box).embedding
        vectors = [_or_raise(r).embedding for r in self.results(images, self.route.full_only, box)]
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

    def results(
        self, images: Iterable[ImageSource], route: Route, box: Sequence[float] | None = None
    ) -> Iterator[StageResult | ImageError]:
        """The graphs' outputs for each image, along this classifier's route or a variation."""
        part = None if box is None else Box.checked(box)
        return chain.from_iterable(self._results(some, route, part) for some in _portions(images))

    def _results(
        self, images: Iterable[ImageSource], route: Route, part: Box | None
    ) -> Iterator[StageResult | ImageError]:
        # Several batches at a time, so that those which a first stage sends on still fill one.
        size = self.runtime.max_batch * (1 if route.threshold is None else 4)
        cores, calls = usable_cores(), self.runtime.concurrency
        starts = (_Pending(image, route.start(image, part)) for image in images)
        photos = map_ahead(_decoded, starts, cores, max(2 * size, cores))
        return chain.from_iterable(map_ahead(self._finish, chunks(photos, size), calls, calls))

    def _result(self, image: Any, route: Route, box: Sequence[float] | None = None) -> StageResult:
        start = route.start(image, None if box is None else Box.checked(box))
        return _or_raise(self._finish([_decoded(_Pending(image, start))])[0])

    def _finish(self, photos: Sequence[_Ready | ImageError]) -> list[StageResult | ImageError]:
        """Each round runs one graph for all the photos that wait for it, the first stage first."""
        states: dict[int, _Ready | StageResult | ImageError] = dict(enumerate(photos))
        while ready := {i: state for i, state in states.items() if isinstance(state, _Ready)}:
            graphs = {photo.call.graph for photo in ready.values()}
            graph = SMALL_GRAPH if SMALL_GRAPH in graphs else MAIN_GRAPH
            due = {i: photo for i, photo in ready.items() if photo.call.graph == graph}
            pixels = [picture.pixels for _, call in due.values() for picture in call.pictures]
            outputs, pending = rows(self.runtimes[graph].run(pixels)), {}
            for index, (image, call) in due.items():
                own: list[Row] = list(islice(outputs, len(call.pictures)))
                if isinstance(following := call.then(own), StageResult):
                    states[index] = following
                else:
                    pending[index] = _Pending(image, following)
            states |= zip(pending, _all_decoded(list(pending.values())), strict=True)
        return cast(list[StageResult | ImageError], list(states.values()))


def _portions(images: Iterable[ImageSource]) -> Iterator[Iterable[ImageSource]]:
    """An image is kept until it is answered, so only so many bytes of them are begun at once."""
    total = 0

    def portion(image: object) -> int:
        nonlocal total
        if isinstance(image, Image.Image):
            total += 4 * image.width * image.height
        elif isinstance(image, np.ndarray | bytes | bytearray | memoryview):
            total += image.nbytes if isinstance(image, np.ndarray) else len(image)
        return total // _PORTION_BYTES

    return (some for _, some in groupby(images, portion))


def _all_decoded(photos: Sequence[_Pending]) -> Iterable[_Ready | ImageError]:
    if len(photos) < 2:  # Threads would take longer to start than one resize does.
        return map(_decoded, photos)
    return map_ahead(_decoded, photos, usable_cores(), len(photos))


def _decoded(photo: _Pending) -> _Ready | ImageError:
    try:
        return _Ready(photo.image, photo.step(None))
    except ImageError as error:
        # Not the error itself, whose traceback would keep the image's pixels in memory.
        return ImageError(error.message, error.code)
    except MemoryError as error:
        return too_large_for_memory(photo.image, error)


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
        cascade: Whether the bundle's first stage, if it has one, answers the easy photos. In a
            bundle that zooms, it finds the subject either way.
        device: `cuda:N`, several as `cuda:0,1`, or `cpu`. `auto` is a GPU runtime's first GPU.
        max_batch: The most images that run at once: by default 32 on a GPU, and a few on the CPU.
        threads: The cores that a runtime on the CPU uses: by default, all.
        compile: Whether the `torch` runtime compiles faster kernels, as it does in `fgvc-serve`.
            The first time, that can take minutes.
    """
    options = RuntimeOptions(device=device, max_batch=max_batch, threads=threads, compile=compile)
    return Classifier(Bundle.open(bundle), runtime, variant, cascade, options)
