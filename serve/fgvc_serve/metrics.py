"""This process's Prometheus metrics, and ways to merge those of several processes."""

from collections.abc import Iterable, Mapping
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
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)

disable_created_metrics()  # type: ignore[no-untyped-call]
_registry = CollectorRegistry()

REQUESTS = Counter(
    "fgvc_requests", "Requests, by route and HTTP status", ["route", "status"], registry=_registry
)
REQUEST_SECONDS = Histogram(
    "fgvc_request_seconds",
    "The duration of successful requests",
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
    registry=_registry,
)
_ANSWERS = Counter(
    "fgvc_answers",
    "Images classified, by the cascade's stage that answered",
    ["model", "stage"],
    registry=_registry,
)
_UNKNOWN = Counter("fgvc_unknown", "Images flagged as unknown", ["model"], registry=_registry)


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
    return generate_latest(_registry)


def sum_metrics(expositions: Iterable[bytes], gauges: bool = True) -> bytes:
    families = (family for text in expositions for family in _families(text))
    return _merged(family for family in families if gauges or family.type != "gauge")


def label_metrics(label: str, expositions: Mapping[str, bytes]) -> bytes:
    """Keeps the sources apart by `label`, since their sum would fall whenever one ended."""
    labelled = []
    for source, text in expositions.items():
        for family in _families(text):
            family.samples = [s._replace(labels=s.labels | {label: source}) for s in family.samples]
            labelled.append(family)
    return _merged(labelled)


def _families(text: bytes) -> Iterable[Metric]:
    return text_string_to_metric_families(text.decode())


def _merged(families: Iterable[Metric]) -> bytes:
    """Samples with one name and the same labels are added up."""
    merged: dict[str, tuple[Metric, dict[object, Sample]]] = {}
    for family in families:
        _, samples = merged.setdefault(family.name, (family, {}))
        for sample in family.samples:
            key = sample.name, frozenset(sample.labels.items())
            before = samples[key].value if key in samples else 0
            samples[key] = sample._replace(value=before + sample.value)
    for family, samples in merged.values():
        family.samples = list(samples.values())
    return generate_latest(SimpleNamespace(collect=lambda: [f for f, _ in merged.values()]))
