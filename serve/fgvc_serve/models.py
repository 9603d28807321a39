"""A served model: what it is, and the way to its graphs."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from fgvc.answers import Row
from fgvc.classifier import Classifier
from fgvc.colour import Pixels
from fgvc.errors import FgvcError
from fgvc.framing import Preprocessing
from fgvc.manifest import MAIN_GRAPH, Manifest, Verification

# One image for each input of a graph -> its outputs. A `Batcher`, here or in another process.
Infer = Callable[[Sequence[Pixels]], Awaitable[Row]]


class ModelCard(BaseModel):
    name: str
    version: str
    method: str
    backbone: str
    runtime: str
    variant: str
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
            device=runtime.device,
            max_batch=runtime.max_batch,
            **manifest.model_dump(include=set(cls.model_fields)),
        )


@dataclass
class ServedModel:
    card: ModelCard
    manifest: Manifest
    graphs: Mapping[str, Infer]
    _failing: bool = False

    async def infer(self, graph: str, images: Sequence[Pixels]) -> Row:
        try:
            row = await self.graphs[graph](images)
        except FgvcError:
            self._failing = True
            raise
        self._failing = False
        return row

    async def is_ready(self) -> bool:
        """After a failure no traffic may come to show a recovery, so the probe tries an image."""
        if self._failing:
            size = self.manifest.preprocessing.size
            try:
                await self.infer(MAIN_GRAPH, [np.zeros((size, size, 3), np.uint8)])
            except FgvcError:
                return False
        return True
