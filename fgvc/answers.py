"""A graph's outputs for one image, as the answer that Python and HTTP callers both get."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from fgvc.errors import FgvcError
from fgvc.images import Picture
from fgvc.manifest import Manifest

Row = Mapping[str, NDArray[np.float32]]
StageName = Literal["small", "full"]
DEFAULT_TOP_K = 5


class Prediction(BaseModel):
    label: str
    index: int
    probability: float


class Region(BaseModel):
    name: str
    box: tuple[int, int, int, int] = Field(description="x1, y1, x2, y2 in the upright photo")


class Answer(BaseModel):
    model: str
    version: str
    stage: StageName = Field(description="`small` where a cascade's first stage gave the answer")
    predictions: list[Prediction] = Field(description="The likeliest class first")
    regions: list[Region] = Field(description="Where the method looked closer, if it does")

    @property
    def label(self) -> str:
        return self.predictions[0].label

    @property
    def probability(self) -> float:
        return self.predictions[0].probability


def answer(
    name: str, manifest: Manifest, row: Row, picture: Picture, top_k: int, stage: StageName = "full"
) -> Answer:
    if top_k < 1:
        raise FgvcError(f"top_k must be at least 1, not {top_k}.")
    logits = row["logits"]
    if not np.isfinite(logits).all():
        raise FgvcError(
            f"The model '{name}' overflowed on this image. Load it with the variant fp32."
        )
    odds = np.exp(logits - logits.max(), dtype=np.float64)
    ranked = np.argsort(-logits, kind="stable")[:top_k]
    probabilities = odds[ranked] / odds.sum()
    return Answer(
        model=name,
        version=manifest.version,
        stage=stage,
        predictions=[
            Prediction(label=manifest.labels[index], index=index, probability=probability)
            for index, probability in zip(ranked.tolist(), probabilities.tolist(), strict=True)
        ],
        regions=[
            Region(name=region, box=_in_photo(row["boxes"][index], picture))
            for index, region in enumerate(manifest.regions if stage == "full" else ())
        ],
    )


def pair_answers(
    name: str, manifest: Manifest, row: Row, pictures: list[Picture], top_k: int
) -> list[Answer]:
    return [
        answer(name, manifest, {"logits": row[output]}, picture, top_k)
        for output, picture in zip(("logits", "partner_logits"), pictures, strict=True)
    ]


def _in_photo(box: NDArray[np.float32], picture: Picture) -> tuple[int, int, int, int]:
    """From 0..1 over the network's input to the photo's pixels."""
    left, top, right, bottom, _, _ = picture.frame
    corners = box.reshape(2, 2) * (right - left, bottom - top) + (left, top)
    x1, y1, x2, y2 = corners.clip(0, (picture.width, picture.height)).round().astype(int).flat
    return x1, y1, x2, y2
