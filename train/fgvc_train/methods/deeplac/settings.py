"""What `--set` can change in Deep LAC."""

from typing import Literal

from pydantic import Field

from fgvc._support.files import Record


class DeepLacSettings(Record):
    # "auto" takes the data set's parts if it marks any; "activations" needs class labels alone.
    parts: Literal["auto", "activations"] = "auto"

    # Of the run's steps, relative to each other.
    whole_share: float = Field(default=30, gt=0)
    localiser_share: float = Field(default=20, gt=0)
    parts_share: float = Field(default=30, gt=0)
    # Of E_l, beside the parts' cross-entropy.
    localisation_weight: float = Field(default=10, ge=0)

    # Off, each crop is the upright square around the localiser's box, and there is no search.
    align: bool = True
    # K, per part. Each gives a template and its mirror image.
    clusters: int = Field(default=30, ge=1, le=100)
    # Of the grey patches that are compared. By default a 14th of the size, from 16 to 32.
    patch_side: int | None = Field(default=None, ge=8, le=64)
    # lambda. It keeps the valve's divisor above 0.
    closeness_weight: float = Field(default=0.01, gt=0)
    # In nats: by how much another pose must beat the localiser's own.
    stay_bonus: float = Field(default=0.01, ge=0)
