"""How long a new image would wait for a model."""

import time
from types import TracebackType

# The pace is a mean over about this many images.
_MEMORY = 32


class Backlog:
    """A `with` block is one image's time in the server, from decoding to its outputs.

    The pace is measured while there is work, so it holds whether decoding, this model or another
    one on the same cores sets it.
    """

    def __init__(self, seconds_each: float) -> None:
        self.images = 0
        self._seconds_each = seconds_each
        self._since = 0.0

    @property
    def seconds(self) -> float:
        return self.images * self._seconds_each

    def __enter__(self) -> None:
        if not self.images:
            self._since = time.monotonic()
        self.images += 1

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.images -= 1
        if error is None:
            now = time.monotonic()
            self._seconds_each += (now - self._since - self._seconds_each) / _MEMORY
            self._since = now
