"""Finding labels that are probably two spellings of one class."""

import re
import unicodedata
from collections.abc import Iterable


def spelling_key(label: str) -> str:
    """Equal for spellings that differ only in case, spaces, underscores or hidden marks."""
    visible = "".join(c for c in label if unicodedata.category(c) != "Cf")
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", visible)).strip().casefold()


def first_near_duplicate(labels: Iterable[str]) -> tuple[str, str] | None:
    spellings: dict[str, str] = {}
    for label in labels:
        if (key := spelling_key(label)) in spellings:
            return spellings[key], label
        spellings[key] = label
    return None
