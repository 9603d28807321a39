"""Fits the default limits to the memory that the server may use."""

import logging
from collections.abc import Iterable
from dataclasses import replace

from fgvc_serve.inference.repository import LoadedModel
from fgvc_serve.settings import FORM_OVERHEAD, MIB, ORDINARY_BYTES, Limits

logger = logging.getLogger(__name__)

# A worker's own interpreter, libraries and slots.
_WORKER_BYTES = 150 * MIB
# The rest is for full batches in the models, and for what the allocator keeps.
_FOR_REQUESTS = 0.75
_MIN_BYTES_PER_WORKER = 64 * MIB
# Of the memory for requests. The other half is for one large image.
_FOR_UPLOADS, _FOR_DECODING, _FOR_QUEUE = 0.2, 0.2, 0.1


def fit_limits(
    limits: Limits, spare: float, models: Iterable[LoadedModel], workers: int, decoders: int
) -> Limits:
    """Lowers the limits that the user has not set, until together they fit in `spare` bytes."""
    budget = max(
        _MIN_BYTES_PER_WORKER * workers,
        _FOR_REQUESTS * spare - _WORKER_BYTES * workers * (workers > 1),
    )
    per_worker = budget / workers
    image_bytes = max(model.route.bytes_held for model in models)

    def lowered(name: str, most: float) -> int:
        value: int = getattr(limits, name)
        return value if name in limits.explicit else min(value, int(most))

    upload = lowered("max_upload", _FOR_UPLOADS * per_worker / 2 - FORM_OVERHEAD)
    buffer = lowered("max_buffer", max(_FOR_UPLOADS * per_worker, 2 * (upload + FORM_OVERHEAD)))
    queue = lowered("max_queue", max(1, _FOR_QUEUE * per_worker / image_bytes))
    decoding = min(decoders * ORDINARY_BYTES, int(_FOR_DECODING * per_worker))
    largest = int(max(budget / 2, budget - workers * (buffer + decoding + queue * image_bytes)))
    logger.info(
        "With %s MiB of memory to spare, the limits are --max-upload %dMiB --max-buffer %dMiB "
        "--max-queue %d. Decoding one image may take up to %s MiB.",
        f"{max(0, spare) // MIB:,.0f}",
        *(upload // MIB, buffer // MIB, queue, f"{largest // MIB:,}"),
    )
    return replace(
        limits,
        max_upload=upload,
        max_buffer=buffer,
        max_queue=queue,
        max_decoding=decoding,
        max_image_memory=largest,
    )
