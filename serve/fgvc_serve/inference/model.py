"""A served model: what it is, and the way from an image to its outputs."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from pydantic import BaseModel, Field

from fgvc.answers import Answer, Reading, answer
from fgvc.bundle.manifest import PAIR_GRAPH, Verification
from fgvc.cascade import Prepared, Route, Stage
from fgvc.classifier import Classifier
from fgvc.images.colour import Pixels
from fgvc.images.framing import Preprocessing
from fgvc_serve.inference.backlog import Backlog
from fgvc_serve.inference.decoding import Decoder
from fgvc_serve.inference.graph import Infer, ServedGraph
from fgvc_serve.metrics import ModelMetrics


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


class Description(NamedTuple):
    """All that a worker needs to know of a model in another process."""

    card: ModelCard
    route: Route
    seconds_each: float  # as first measured


class ServedModel:
    def __init__(
        self, description: Description, graphs: Mapping[str, Infer], decoder: Decoder
    ) -> None:
        self.card, self.route, seconds_each = description
        self.metrics = ModelMetrics.of(self.card.name, list(graphs))
        self.backlog = Backlog(seconds_each)
        # So many images in progress keep the decoders and the device busy.
        self.window = max(4 * self.card.max_batch, 2 * decoder.threads)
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

    async def works(self, timeout: float) -> bool:
        return all(await asyncio.gather(*(g.works(timeout) for g in self._graphs.values())))

    async def read(self, image: bytes | Pixels, stages: Sequence[Stage]) -> Reading:
        """An encoded image, or the graph's own input, through `stages` until one accepts it."""
        with self.backlog:
            picture, inputs = await self._prepare(image)
            for stage in stages:
                row = await self._graphs[stage.graph](inputs[stage.graph])
                if reading := stage.read(row, picture):
                    return reading
        raise AssertionError("The last stage accepts all.")

    async def classify(self, content: bytes, top_k: int, explain: bool) -> Answer:
        reading = self.counted(await self.read(content, self.route.stages))
        return answer(self.card.name, self.route.manifest, reading, top_k, explain)

    async def classify_pair(
        self, contents: Sequence[bytes], top_k: int, explain: bool
    ) -> list[Answer]:
        alone = [self.counted(await self.read(c, self.route.full_only)) for c in contents]
        # The two travel as one row of a batch, so other requests' images never meet them.
        with self.backlog:
            row = await self._graphs[PAIR_GRAPH](*(reading.picture.pixels for reading in alone))
        return self.route.pair_answers(self.card.name, alone, row, top_k, explain)

    def counted(self, reading: Reading) -> Reading:
        self.metrics.answers[reading.stage].inc()
        if reading.unknown:
            self.metrics.unknown.inc()
        return reading

    async def _prepare(self, image: bytes | Pixels) -> Prepared:
        if not isinstance(image, bytes):
            return self.route.as_given(image)
        # Decoded before it joins a batch, where a bad upload would fail the others.
        started = time.perf_counter()
        prepared = await self._decoder.decode(partial(self.route.prepare, image))
        self.metrics.seconds["decode"].observe(time.perf_counter() - started)
        return prepared
