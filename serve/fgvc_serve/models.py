"""A served model: what it is, and the way to its graphs."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from pydantic import BaseModel

from fgvc.answers import Row
from fgvc.cascade import Route
from fgvc.classifier import Classifier
from fgvc.colour import Pixels
from fgvc.errors import FgvcError
from fgvc.framing import Preprocessing
from fgvc.manifest import Manifest, Verification

# One image for each input of a graph -> its outputs. A `Batcher`, here or in another process.
Infer = Callable[[Sequence[Pixels]], Awaitable[Row]]


class ModelCard(BaseModel):
    name: str
    version: str
    method: str
    backbone: str
    runtime: str
    variant: str
    cascade_threshold: float | None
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
            device=runtime.device,
            max_batch=runtime.max_batch,
            **manifest.model_dump(include=set(cls.model_fields) - {"cascade_threshold"}),
        )


@dataclass
class ServedModel:
    card: ModelCard
    manifest: Manifest
    graphs: Mapping[str, Infer]
    _failing: set[str] = field(default_factory=set)

    @cached_property
    def route(self) -> Route:
        return Route(self.manifest, self.card.cascade_threshold)

    async def infer(self, graph: str, images: Sequence[Pixels]) -> Row:
        try:
            row = await self.graphs[graph](images)
        except FgvcError:
            self._failing.add(graph)
            raise
        self._failing.discard(graph)
        return row

    async def is_ready(self) -> bool:
        """After a failure no traffic may come to show a recovery, so the probe tries an image."""
        for graph in list(self._failing):
            size = self.manifest.graphs[graph].size
            blank = np.zeros((size, size, 3), np.uint8)
            try:
                await self.infer(graph, [blank] * len(self.manifest.graphs[graph].inputs))
            except FgvcError:
                return False
        return True
