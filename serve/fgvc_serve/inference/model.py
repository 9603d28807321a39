"""A model as requests use it: from an image, through decoding and the graphs, to an answer."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import TracebackType

from pydantic import BaseModel, Field

from fgvc.answers import Answer, Row, StageResult, answer
from fgvc.bundle.manifest import PAIR_GRAPH, Verification
from fgvc.cascade import Call, Route, Step
from fgvc.classifier import Classifier
from fgvc.images.colour import Pixels
from fgvc.images.framing import Box, Preprocessing
from fgvc_serve.inference.decoding import Decoder
from fgvc_serve.inference.graph import Infer, ServedGraph
from fgvc_serve.metrics import ModelMetrics

# The time per image is a moving average over about this many.
_AVERAGED_IMAGES = 32


class ModelCard(BaseModel):
    name: str
    version: str
    method: str
    backbone: str
    runtime: str
    variant: str
    cascade_threshold: float | None
    calibrated: bool = Field(description="Whether its probabilities have a fitted temperature")
    detects_unknown: bool
    pairs: bool = Field(description="Whether it serves /classify/pair")
    device: str
    max_batch: int
    preprocessing: Preprocessing
    regions: tuple[str, ...]
    verifications: tuple[Verification, ...]
    labels: tuple[str, ...]

    @classmethod
    def of(cls, name: str, classifier: Classifier) -> "ModelCard":
        manifest, runtime = classifier.manifest, classifier.runtime
        return cls(
            name=name,
            version=manifest.version,
            runtime=runtime.name,
            variant=runtime.file.precision,
            cascade_threshold=classifier.cascade_threshold,
            calibrated=bool(manifest.calibrations),
            detects_unknown=manifest.detects_unknown,
            pairs=PAIR_GRAPH in manifest.graphs,
            device=runtime.device,
            max_batch=runtime.max_batch,
            **manifest.model_dump(include=set(cls.model_fields) - {"cascade_threshold"}),
        )


class Backlog:
    """Estimates how long a new image would wait. A `with` block spans the work on one image.

    The speed is measured only while there is work, so the estimate holds whether the bottleneck
    is decoding, this model or another model on the same cores.
    """

    def __init__(self, seconds_per_image: float) -> None:
        self.images = 0
        self._seconds_per_image = seconds_per_image
        self._since = 0.0

    @property
    def seconds(self) -> float:
        return self.images * self._seconds_per_image

    def __enter__(self) -> None:
        if not self.images:
            self._since = time.monotonic()
        self.images += 1

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.images -= 1
        if error is None:
            now = time.monotonic()
            self._seconds_per_image += (
                now - self._since - self._seconds_per_image
            ) / _AVERAGED_IMAGES
            self._since = now


class ServedModel:
    def __init__(
        self,
        card: ModelCard,
        route: Route,
        seconds_per_image: float,
        graphs: Mapping[str, Infer],
        decoder: Decoder,
    ) -> None:
        self.card, self.route = card, route
        self.metrics = ModelMetrics.of(self.card.name, list(graphs))
        self.backlog = Backlog(seconds_per_image)
        # This many images in progress keep the decoders and the device busy.
        self.concurrency = max(4 * self.card.max_batch, 2 * decoder.threads)
        self._decoder = decoder
        self._graphs = {
            name: ServedGraph(name, self.route.manifest.graphs[name], infer, self.metrics)
            for name, infer in graphs.items()
        }
        self._users, self._idle = 0, asyncio.Event()
        self._idle.set()

    @contextmanager
    def in_use(self, images: int) -> Iterator[None]:
        self._users += 1
        self._idle.clear()
        self.metrics.queue_depth.inc(images)
        try:
            yield
        finally:
            self.metrics.queue_depth.dec(images)
            self._users -= 1
            if not self._users:
                self._idle.set()

    async def until_idle(self) -> None:
        await self._idle.wait()

    async def is_ready(self, timeout: float) -> bool:
        return all(await asyncio.gather(*(g.is_ready(timeout) for g in self._graphs.values())))

    async def run(self, image: bytes | Pixels, route: Route, box: Box | None = None) -> StageResult:
        """Takes an encoded image, or the main graph's own input, along `route`."""
        with self.backlog:
            step: Step | Call | StageResult
            step = route.start(image, box) if isinstance(image, bytes) else route.as_given(image)
            decoding = 0.0
            while not isinstance(step, StageResult):
                # Decoded before it joins a batch, where a bad upload would fail the others.
                started = time.perf_counter()
                call = step if isinstance(step, Call) else await self._decoder.decode(step)
                decoding += time.perf_counter() - started
                step = call.then(await self._rows(call))
        if isinstance(image, bytes):
            self.metrics.seconds["decode"].observe(decoding)
        return step

    async def classify(self, content: bytes, top_k: int, explain: bool, box: Box | None) -> Answer:
        result = self.counted(await self.run(content, self.route, box))
        return answer(self.card.name, self.route.manifest, result, top_k, explain)

    async def classify_pair(
        self, contents: Sequence[bytes], top_k: int, explain: bool
    ) -> list[Answer]:
        alone = [self.counted(await self.run(c, self.route.full_only)) for c in contents]
        # The two travel as one row of a batch, so other requests' images never meet them.
        with self.backlog:
            row = await self._graphs[PAIR_GRAPH](*(result.picture.pixels for result in alone))
        return self.route.pair_answers(self.card.name, alone, row, top_k, explain)

    def counted(self, result: StageResult) -> StageResult:
        self.metrics.answers[result.stage].inc()
        if result.unknown:
            self.metrics.unknown.inc()
        return result

    async def _rows(self, call: Call) -> Sequence[Row]:
        graph = self._graphs[call.graph]
        if len(call.pictures) == 1:  # A task for it would cost more than its own work here.
            return [await graph(call.pictures[0].pixels)]
        return await asyncio.gather(*(graph(picture.pixels) for picture in call.pictures))
