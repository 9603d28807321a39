"""Labels that a person may well have meant as one."""

import re
import unicodedata
from collections.abc import Iterable


def loosely(label: str) -> str:
    """Equal for spellings that differ only in case, spaces, underscores or what does not show."""
    visible = "".join(c for c in label if unicodedata.category(c) != "Cf")
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", visible)).strip().casefold()


def first_twins(labels: Iterable[str]) -> tuple[str, str] | None:
    spellings: dict[str, str] = {}
    for label in labels:
        if (key := loosely(label)) in spellings:
            return spellings[key], label
        spellings[key] = label
    return None
