"""The server's limits, and who may use it."""

import sys
from dataclasses import dataclass, field

from fgvc.errors import FgvcError
from fgvc.limits import MAX_PIXELS

MIB = 2**20
MAX_BATCH_FILES = 256
# Room for a form's boundaries, headers and other fields.
FORM_OVERHEAD = MIB
# Images that need more memory than this are decoded one at a time.
ORDINARY_BYTES = 256 * MIB
# The body of a batch request may be this many times as large as one image.
_BATCH_BODY_FACTOR = 4


@dataclass(frozen=True)
class Limits:
    """The defaults assume ample memory. `fit_limits` lowers those that are not `explicit`."""

    max_upload: int = 64 * MIB  # bytes per image
    max_pixels: int = MAX_PIXELS  # per image
    max_queue: int = 512  # images per worker that are decoding, waiting or running
    max_buffer: int = 1024 * MIB  # bytes of all the uploads in a worker
    timeout: float = 30  # seconds from a complete upload to its answer
    upload_stall: float = 30  # seconds that an upload may go without progress
    max_decoding: int = ORDINARY_BYTES  # bytes for all the ordinary images that a worker decodes
    max_image_memory: int = sys.maxsize  # bytes to decode one image
    explicit: frozenset[str] = frozenset()  # the names of the limits that the user set

    def __post_init__(self) -> None:
        if self.max_body < self.max_upload:
            least = 2 * (self.max_upload + FORM_OVERHEAD) // MIB + 1
            raise FgvcError(f"For this --max-upload, --max-buffer must be at least {least}MiB.")

    @property
    def shutdown_timeout(self) -> int:
        """Seconds to finish after SIGTERM. It is long, as each result renews a batch's timeout."""
        return max(60, round(10 * self.timeout))

    @property
    def max_files(self) -> int:
        return min(MAX_BATCH_FILES, self.max_queue)

    @property
    def max_body(self) -> int:
        """The bytes of a request with several images, which may take half of the buffer."""
        return min(_BATCH_BODY_FACTOR * self.max_upload, self.max_buffer // 2 - FORM_OVERHEAD)


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    # Without a key, the Host header must be a loopback name or in `hosts`, unless `any_host`.
    any_host: bool = False
    hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()


@dataclass(frozen=True)
class LogSettings:
    as_json: bool = True
    level: str = "info"


@dataclass(frozen=True)
class Settings:
    limits: Limits = Limits()
    access: Access = Access()
    logging: LogSettings = LogSettings()
