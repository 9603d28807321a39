"""`manifest.json`: all that is needed to run a bundle, and the evidence that it is right."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fgvc._support.files import Record
from fgvc.images.framing import Preprocessing

MAIN_GRAPH = "model"
PAIR_GRAPH = "pair"
SMALL_GRAPH = "small"
# In a verification record: the small graph and the main one together.
CASCADE = "cascade"

Precision = Literal["fp32", "bf16", "fp16", "int8"]
# How a graph cuts regions from its own input: each of its `boxes` from the one before, or all of
# its `poses` from the input.
Zooms = Literal["nested", "posed"]


def _bare(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(
            f"{name!r} is no plain file name, and may lead outside the bundle's folder"
        )
    return name


FileName = Annotated[str, AfterValidator(_bare)]


def is_quantised(graph: str) -> bool:
    """Whether `--int8` covers a graph. The accuracy budget is measured on single photos only."""
    return graph != PAIR_GRAPH


class Variant(Record):
    """One file that computes a graph in one precision. bf16 is computed from FP32's file."""

    name: Precision
    file: FileName
    # In INT8 and bf16 each engine rounds in its own way, so only those that export measured may
    # serve them. With none named, any may.
    runtimes: tuple[str, ...] = ()


class Graph(Record):
    """Inputs are uint8 [N,S,S,3], RGB. Outputs are float32 [N, *shape]."""

    inputs: tuple[str, ...]
    outputs: dict[str, tuple[int, ...]]
    variants: tuple[Variant, ...]
    size: int = Field(ge=1)  # S
    zooms: Zooms | None = None
    # An output that is chosen among candidates -> the output with its lead over the runner-up.
    choices: dict[str, str] = Field(default_factory=dict)


class Difference(Record):
    """A paired difference in points of top-1 accuracy, with its 95 % interval."""

    points: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.points:+.1f} ({self.low:+.1f} to {self.high:+.1f})"


class Verification(Record):
    """One file, run beside the training model on held-out photos."""

    graph: str
    variant: Precision
    runtime: str
    device: str
    emulated: bool
    photos: int
    views: int = 1  # of each photo
    # There were no photos, so the images were generated, and have no accuracy.
    generated: bool = False
    max_logit_error: float
    top1_disagreements: int
    accuracy: float | None
    accuracy_change: Difference | None
    # For a graph that searches for poses: the share, 0 to 1, that are the training model's.
    agreeing_poses: float | None = None
    # For the cascade: the share, 0 to 1, that goes on to the main graph.
    sent_on: float | None = None


class Familiarity(Record):
    """The two scores of held-out photos, and the sum of them that 95 % of such photos reach."""

    energy_mean: float
    energy_spread: float = Field(gt=0)
    likeness_mean: float
    likeness_spread: float = Field(gt=0)
    threshold: float


class Calibration(Record):
    graph: str
    variant: Precision
    temperature: float = Field(gt=0)
    familiarity: Familiarity | None = None


class DroppedPart(Record):
    name: str
    weights: int


class Manifest(Record):
    format_version: int = 5
    method: str
    backbone: str
    weights_sha256: str
    # The code that trained it, if that was not fgvc.
    imported_from: str | None = None
    labels: tuple[str, ...] = Field(min_length=2)
    regions: tuple[str, ...] = ()
    preprocessing: Preprocessing
    graphs: dict[str, Graph]
    files: dict[FileName, str]
    # The small graph answers where its top logit leads the next by more than this.
    cascade_threshold: float | None = None
    # The same in INT8, which has less of the budget left.
    int8_threshold: float | None = None
    # The points of top-1 accuracy that INT8 and the cascade were allowed to cost together.
    max_drop: float | None = None
    dropped: tuple[DroppedPart, ...] = ()
    verifications: tuple[Verification, ...] = ()
    calibrations: tuple[Calibration, ...] = ()
    # Hashes of the photos that those were fitted on, of these with their labels, and of any others
    # that gave the class means. Format 3 has only the first.
    calibrated_on: str | None = None
    labelled_as: str | None = None
    means_from: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, fields: Any) -> Any:
        """Up to format 3, float files named their runtimes, and torch had a pickle of its own.

        Up to format 4, zooms and choices showed only in the outputs' names, and INT8 shared the
        cascade's threshold.
        """
        version = fields.get("format_version", 5)
        if version < 5:
            fields["int8_threshold"] = fields.get("cascade_threshold")
            for graph in fields["graphs"].values():
                if "poses" in graph["outputs"]:
                    graph |= {"zooms": "posed", "choices": {"poses": "pose_margin"}}
                elif "boxes" in graph["outputs"]:
                    graph["zooms"] = "nested"
        if version < 4:
            for graph in fields["graphs"].values():
                graph["variants"] = [
                    variant if variant["name"] == "int8" else variant | {"runtimes": ()}
                    for variant in graph["variants"]
                    if not variant["file"].endswith(".pt2")
                ]
        return fields

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if repeated := [label for label, count in Counter(self.labels).items() if count > 1]:
            raise ValueError(f"the label {repeated[0]!r} stands more than once")
        main = self.graphs.get(MAIN_GRAPH)
        if main is None or main.outputs.get("logits") != (len(self.labels),):
            raise ValueError(f"the graph '{MAIN_GRAPH}' must give one logit per label")
        small = self.graphs.get(SMALL_GRAPH)
        if {self.cascade_threshold, self.int8_threshold} != {None} and small is None:
            raise ValueError(f"a cascade needs the graph '{SMALL_GRAPH}'")
        if self.glances and (small is None or "subject" not in small.outputs):
            raise ValueError(f"a zoom needs the output 'subject' of the graph '{SMALL_GRAPH}'")
        for graph in self.graphs.values():
            if unhashed := {variant.file for variant in graph.variants} - set(self.files):
                raise ValueError(f"{', '.join(sorted(unhashed))} has no hash")
            if absent := {*graph.choices, *graph.choices.values()} - graph.outputs.keys():
                raise ValueError(f"the choice {', '.join(sorted(absent))} is no output")
        return self

    def with_variants(self, graph: str, variants: Iterable[Variant]) -> Self:
        changed = self.graphs[graph].model_copy(update={"variants": tuple(variants)})
        return self.model_copy(update={"graphs": self.graphs | {graph: changed}})

    def with_records(self, records: Iterable[Verification]) -> Self:
        """Each takes the place of an earlier one of the same check."""
        latest = {(r.graph, r.variant, r.runtime): r for r in (*self.verifications, *records)}
        return self.model_copy(update={"verifications": tuple(latest.values())})

    def with_threshold(self, threshold: float | None) -> Self:
        """In every precision."""
        return self.model_copy(update={"cascade_threshold": threshold, "int8_threshold": threshold})

    def threshold(self, precision: Precision) -> float | None:
        return self.int8_threshold if precision == "int8" else self.cascade_threshold

    def calibration(self, graph: str, precision: str) -> Calibration | None:
        """FP16 and bf16 share FP32's."""
        key = graph, "int8" if precision == "int8" else "fp32"
        return next((c for c in self.calibrations if (c.graph, c.variant) == key), None)

    @property
    def glances(self) -> bool:
        """Whether the small graph looks at the whole photo first, to find the subject."""
        return self.preprocessing.resize == "zoom"

    @property
    def detects_unknown(self) -> bool:
        return any(calibration.familiarity for calibration in self.calibrations)

    @cached_property
    def version(self) -> str:
        """With an answer's variant and stage, it defines the answer. Adding either keeps it."""
        fields = {"weights_sha256", "labels", "preprocessing"}
        fields |= {"calibrated_on", "labelled_as", "means_from"}
        identity = self.model_dump_json(include=fields, exclude_none=True)
        return hashlib.sha256(identity.encode()).hexdigest()[:8]
