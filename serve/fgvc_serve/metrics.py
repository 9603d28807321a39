"""Prometheus metrics. With several workers each writes to a shared folder, and any sums them."""

import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import NamedTuple

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

# The library reads it on import, so only a worker that starts with it is affected.
FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)

disable_created_metrics()  # type: ignore[no-untyped-call]
_registry = CollectorRegistry()

REQUESTS = Counter(
    "fgvc_requests", "Requests, by how they ended", ["route", "status"], registry=_registry
)
REQUEST_SECONDS = Histogram(
    "fgvc_request_seconds",
    "From a request's head to its answer, where it succeeded",
    ["route"],
    buckets=_SECONDS,
    registry=_registry,
)
RELOADS = Counter("fgvc_reloads", "Reloads", ["model", "outcome"], registry=_registry)
_STAGE_SECONDS = Histogram(
    "fgvc_stage_seconds",
    "Time in each stage: upload, decode, queue and model",
    ["model", "stage"],
    buckets=_SECONDS,
    registry=_registry,
)
_BATCH_SIZE = Histogram(
    "fgvc_batch_size",
    "For each image, the size of the batch that it ran in",
    ["model", "graph"],
    buckets=_SIZES,
    registry=_registry,
)
_QUEUE_DEPTH = Gauge(
    "fgvc_queue_depth",
    "Images that are decoding, waiting or running",
    ["model"],
    multiprocess_mode="livesum",
    registry=_registry,
)
_ANSWERS = Counter(
    "fgvc_answers",
    "Images classified, by the cascade's stage that answered",
    ["model", "stage"],
    registry=_registry,
)
_UNKNOWN = Counter("fgvc_unknown", "Images of none of the classes", ["model"], registry=_registry)


class ModelMetrics(NamedTuple):
    """One model's series, looked up once."""

    seconds: dict[str, Histogram]
    batch_size: dict[str, Histogram]
    answers: dict[str, Counter]
    queue_depth: Gauge
    unknown: Counter

    @classmethod
    def of(cls, model: str, graphs: list[str]) -> "ModelMetrics":
        return cls(
            {s: _STAGE_SECONDS.labels(model, s) for s in ("upload", "decode", "queue", "model")},
            {graph: _BATCH_SIZE.labels(model, graph) for graph in graphs},
            {stage: _ANSWERS.labels(model, stage) for stage in ("small", "full")},
            _QUEUE_DEPTH.labels(model),
            _UNKNOWN.labels(model),
        )


def exposition() -> bytes:
    if FOLDER_VARIABLE not in os.environ:
        return generate_latest(_registry)
    return generate_latest(MultiProcessCollector(None))  # type: ignore[no-untyped-call]


def side_by_side(label: str, expositions: Mapping[str, bytes]) -> bytes:
    """Several as one, told apart by `label`. A sum would fall whenever one of them ended."""
    families: dict[str, Metric] = {}
    for source, text in expositions.items():
        for family in text_string_to_metric_families(text.decode()):
            samples = [s._replace(labels=s.labels | {label: source}) for s in family.samples]
            family.samples = []
            families.setdefault(family.name, family).samples += samples
    return generate_latest(SimpleNamespace(collect=families.values))
