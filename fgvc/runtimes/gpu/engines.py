"""The TensorRT engines that a bundle keeps in `engines/`."""

import logging
import re
from pathlib import Path

from fgvc._support.files import write_atomically
from fgvc.bundle import GraphFile

logger = logging.getLogger(__name__)


def engine_path(file: GraphFile, tensorrt_version: str, gpu: str, max_batch: int) -> Path:
    """The name holds all that an engine is tied to, so a stale one is never found."""
    key = f"{file.path.stem}-{file.sha256[:16]}-trt{tensorrt_version}-{gpu}-batch{max_batch}"
    return file.bundle.folder / "engines" / (re.sub(r"[^\w.-]+", "_", key) + ".engine")


def read_engine(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        logger.warning("%s cannot be read (%s), so it is built again.", path, error.strerror)
        return None


def store_engine(path: Path, plan: bytes) -> None:
    """A bundle on a read-only volume still serves; it builds its engine at each start."""
    try:
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, plan)
    except OSError as error:
        logger.warning(
            "The engine could not be cached in %s (%s), so the next start builds it again.",
            path.parent,
            error.strerror,
        )
