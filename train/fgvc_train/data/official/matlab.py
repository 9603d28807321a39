"""The MATLAB files in which Stanford lists its sets."""

from pathlib import Path
from typing import Any


def variables(path: Path) -> dict[str, Any]:
    """Structs come as dicts and cells as sequences."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    with path.open("rb") as file:
        try:
            found: dict[str, Any] = loadmat(file, simplify_cells=True)
        except (MatReadError, OSError, TypeError) as error:
            raise ValueError(f"{path.name} is damaged ({error})") from error
    return found
