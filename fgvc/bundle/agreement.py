"""Whether two computations of one graph agree. Export and the GPU start-up check share it.

A graph may zoom in on its `boxes`. Rounding moves those by a fraction of a pixel, and the zoom
magnifies that. So where an image's outputs differ, the reference is run again at the candidate's
own regions. The regions must still agree, and so must all that follows them.

A graph may also choose among candidates, as in a search. Its `Graph.choices` then name the outputs
that hold each choice and its lead over the runner-up. In a near tie, either choice is right.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from fgvc.bundle.manifest import Precision
from fgvc.errors import VerificationError

Outputs = Mapping[str, NDArray[np.float32]]
Choices = Mapping[str, str]
# An image's row, and the candidate's outputs for it as a batch of one -> the reference's at those
# regions. Its `boxes` and `poses` stay those that it would have chosen itself.
Rerun = Callable[[int, Outputs], Outputs]

# The largest error allowed, as a share of an output's largest magnitude. Rounding stays several
# times below these; a wrong weight, operator or channel order lands far above.
TOLERANCE: dict[Precision, float] = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 0.1, "int8": 0.3}
NEAR_TIE = 1e-3


def require_agreement(
    reference: Outputs,
    candidate: Outputs,
    precision: Precision,
    complaint: str,
    rerun: Rerun | None = None,
    choices: Choices = MappingProxyType({}),
) -> None:
    """Raise `complaint`, its `{}` filled with the finding, unless every output is close.

    Without `rerun`, what follows a near tie cannot be compared, and is left out.
    """

    def refusal(finding: str) -> VerificationError:
        return VerificationError(complaint.replace("{}", finding))

    for name, expected in reference.items():
        if (shape := candidate[name].shape) != expected.shape:
            raise refusal(f"'{name}' has shape {list(shape)}, not {list(expected.shape)}")
        if not np.isfinite(candidate[name]).all():
            raise refusal(f"'{name}' holds NaN or infinity")
    allowed = {
        name: TOLERANCE[precision] * _magnitude(name, values, choices)
        for name, values in reference.items()
    }

    def excesses(expected: Outputs, actual: Outputs) -> dict[str, float]:
        errors = {name: _error(name, actual[name] - expected[name]) for name in expected}
        return {name: error for name, error in errors.items() if not error <= allowed[name]}

    ties, decided = _near_ties(reference, choices), decided_rows(reference, choices)
    for row in range(len(ties)):
        expected_row, actual = (
            {name: values[row : row + 1] for name, values in outputs.items()}
            for outputs in (reference, candidate)
        )
        whole = decided[row] or rerun is not None
        names = _comparable(expected_row, actual, choices, ties[row], whole)
        found = excesses({name: expected_row[name] for name in names}, actual)
        if found and rerun:
            # A heat map is of the whole image, and belongs to the top class of its own run.
            again = expected_row | {k: v for k, v in rerun(row, actual).items() if k != "heatmap"}
            found = excesses({name: again[name] for name in names}, actual)
        for name, error in found.items():
            raise refusal(f"'{name}' is off by {error:.3g}, where {allowed[name]:.3g} is allowed")


def decided_rows(reference: Outputs, choices: Choices) -> NDArray[np.bool_]:
    """The images with no near tie. If there is none, all: comparing nothing would pass anything."""
    rows = ~_near_ties(reference, choices)
    return rows if rows.any() else ~rows


def agreeing_share(reference: Outputs, candidate: Outputs, choices: Choices) -> float | None:
    """Of the choices [N,...,values], if the graph makes any. Near ties count."""
    errors = [np.abs(candidate[name] - reference[name]).max(-1).ravel() for name in choices]
    return float((np.concatenate(errors) <= TOLERANCE["fp32"]).mean()) if errors else None


def _near_ties(reference: Outputs, choices: Choices) -> NDArray[np.bool_]:
    rows = np.zeros(len(reference["logits"]), dtype=bool)
    for lead in choices.values():
        rows |= (np.abs(reference[lead]) <= NEAR_TIE).reshape(len(rows), -1).any(1)
    return rows


def _comparable(
    reference: Outputs, candidate: Outputs, choices: Choices, tied: bool, whole: bool
) -> list[str]:
    """Which of one image's outputs must agree. `whole` includes those that follow a choice."""

    def counts(name: str) -> bool:
        if name in choices.values():  # Whoever wins a near tie, the lead stays small.
            return True
        if name in choices:
            return not tied
        if name == "heatmap":  # It belongs to the top class, which rounding may change.
            return whole and bool(reference["logits"].argmax() == candidate["logits"].argmax())
        return whole

    return list(filter(counts, reference))


def _error(name: str, differences: NDArray[np.float32]) -> float:
    # A zoom is placed by many cells of these maps, so one cell's rounding does not matter.
    errors = np.abs(differences)
    return float(errors.mean() if name in ("subject", "attention") else errors.max())


def _magnitude(name: str, values: NDArray[np.float32], choices: Choices) -> float:
    if name.endswith("logits"):
        # An offset common to all classes changes no probability, so it must not widen the limit.
        # Below 1, errors within the tolerance barely move a probability either.
        return max(float(np.ptp(values, axis=1).max()) / 2, 1.0)
    if name in choices.values():
        # A difference of two scores carries their rounding, however small it is itself.
        return max(float(np.abs(values).max()), 1.0)
    return float(np.abs(values).max())
