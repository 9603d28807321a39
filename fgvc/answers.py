"""A graph's outputs for one image, as the answer that Python and HTTP callers both get."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from fgvc.bundle.calibration import Vector, is_unknown, probabilities, unit
from fgvc.bundle.manifest import Manifest, Precision
from fgvc.errors import FgvcError
from fgvc.images import Picture
from fgvc.images.framing import Box

Row = Mapping[str, NDArray[np.float32]]
StageName = Literal["small", "full"]
Corners = tuple[int, int, int, int]
DEFAULT_TOP_K = 5


class Prediction(BaseModel):
    label: str
    index: int
    probability: float


class Region(BaseModel):
    name: str
    box: Corners = Field(description="x1, y1, x2, y2 in the upright photo")


class Heatmap(BaseModel):
    grid: list[list[float]] = Field(description="Rows from the top, of 0 (least) to 1 (most)")
    box: Corners = Field(description="What the grid covers. A padded input reaches past the photo.")


class Answer(BaseModel):
    model: str
    version: str
    variant: Precision = Field(description="The precision that the model was loaded in")
    unknown: bool | None = Field(
        None, description="The photo seems to be of none of the classes. Null if uncalibrated."
    )
    familiarity: float | None = Field(None, description="The score behind it: unknown below 0")
    stage: StageName = Field(description="`small` where a cascade's first stage gave the answer")
    predictions: list[Prediction] = Field(description="The likeliest class first")
    regions: list[Region] = Field(
        description="Where the model looked closer: `zoom`, then the method's own regions"
    )
    size: tuple[int, int] | None = Field(None, description="The upright photo's width and height")
    heatmap: Heatmap | None = Field(
        None, description="With `explain`: what spoke for the top class", exclude_if=lambda v: not v
    )

    @property
    def label(self) -> str:
        return self.predictions[0].label

    @property
    def probability(self) -> float:
        return self.predictions[0].probability


class StageResult(NamedTuple):
    """What the stage that answered made of an image."""

    stage: StageName
    row: Row
    picture: Picture  # what that stage saw
    zoomed: bool  # whether a glance chose it
    temperature: float
    familiarity: float | None
    variant: Precision
    first: "StageResult | None" = None  # the first stage's, if that sent the photo on

    @property
    def unknown(self) -> bool | None:
        return is_unknown(self.familiarity)

    @property
    def probabilities(self) -> NDArray[np.float64]:
        return probabilities(self.row["logits"], self.temperature)

    @property
    def embedding(self) -> Vector:
        return unit(self.row["embedding"])


def require_finite(logits: Vector) -> None:
    if not np.isfinite(logits).all():
        raise FgvcError("The model overflowed on this image. Load it with the variant fp32.")


def answer(name: str, manifest: Manifest, result: StageResult, top_k: int, explain: bool) -> Answer:
    if top_k < 1:
        raise FgvcError(f"top_k must be at least 1, not {top_k}.")
    stage, row, picture, zoomed, _, familiarity, variant, _ = result
    ranked = np.argsort(-row["logits"], kind="stable")[:top_k]
    chances = result.probabilities[ranked]
    seen = picture.frame.box
    regions = [("zoom", seen)] if zoomed else []
    if stage == "full" and manifest.regions:
        boxes = (seen.part(Box(*box)) for box in row["boxes"])
        regions += zip(manifest.regions, boxes, strict=True)
    return Answer(
        model=name,
        version=manifest.version,
        variant=variant,
        unknown=result.unknown,
        familiarity=familiarity,
        stage=stage,
        predictions=[
            Prediction(label=manifest.labels[index], index=index, probability=probability)
            for index, probability in zip(ranked.tolist(), chances.tolist(), strict=True)
        ],
        regions=[Region(name=name, box=_in_photo(box, picture)) for name, box in regions],
        size=(picture.width, picture.height),
        heatmap=_heatmap(row["heatmap"], picture) if explain and "heatmap" in row else None,
    )


def _heatmap(values: NDArray[np.float32], picture: Picture) -> Heatmap:
    grid = (values.astype(np.float64) - values.min()) / max(float(np.ptp(values)), 1e-12)
    x1, y1, x2, y2 = map(round, picture.frame.box)
    return Heatmap(grid=grid.clip(0, 1).round(3).tolist(), box=(x1, y1, x2, y2))


def _in_photo(box: Box, picture: Picture) -> Corners:
    x1, y1, x2, y2 = np.clip(box, 0, 2 * (picture.width, picture.height)).round().astype(int)
    return x1, y1, x2, y2
