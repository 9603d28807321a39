"""The server's limits."""

from dataclasses import dataclass

MIB = 2**20
DEFAULT_MAX_QUEUE = 512
MOST_BATCH_FILES = 256
# The body of a batch request may be this many times as large as one image.
BATCH_BODY_FACTOR = 4


@dataclass(frozen=True)
class Limits:
    max_upload: int = 64 * MIB  # bytes per image
    max_queue: int = DEFAULT_MAX_QUEUE  # images per worker that are decoding, waiting or running

    @property
    def max_files(self) -> int:
        return min(MOST_BATCH_FILES, self.max_queue)
