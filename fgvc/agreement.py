"""Whether two computations of one graph agree. Export and the GPU start-up check share it.

A graph may choose among candidates, as in a search. It then gives its choices as `<thing>s`, and
their lead over the runner-up as `<thing>_margin`. In a near tie, rounding may choose otherwise and
change all that follows, so such an image is left out.

A graph may also zoom in on its `boxes`. FP16 moves those by a fraction of a pixel, which changes a
few images' other outputs by more than rounding would. Every box must then still agree, and so
must the median image's other outputs; the worst image's may be five times as far off.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from fgvc.errors import VerificationError
from fgvc.manifest import Precision

Outputs = Mapping[str, NDArray[np.float32]]

# The largest error allowed, as a share of an output's largest magnitude. Rounding stays several
# times below these; a wrong weight, operator or channel order lands far above.
TOLERANCE: dict[Precision, float] = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 0.1, "int8": 0.3}
NEAR_TIE = 1e-3
_ODD_ZOOM = 5
_MARGIN = "_margin"


def require_agreement(
    reference: Outputs, candidate: Outputs, precision: Precision, complaint: str
) -> None:
    """Raise `complaint`, its `{}` filled with the finding, unless every output is close."""
    zooms_moved = precision == "fp16" and _boxes_differ(reference, candidate)
    for name, expected in reference.items():
        actual = candidate[name]
        if actual.shape != expected.shape:
            finding = f"'{name}' has shape {list(actual.shape)}, not {list(expected.shape)}"
        elif not np.isfinite(actual).all():
            finding = f"'{name}' holds NaN or infinity"
        else:
            rows = _comparable_rows(name, reference, candidate)
            errors = np.abs(actual - expected).reshape(len(rows), -1).max(1)[rows]
            error, allowed = (
                errors.max(initial=0),
                TOLERANCE[precision] * _magnitude(name, expected),
            )
            if zooms_moved and name != "boxes" and error > allowed >= np.median(errors):
                allowed *= _ODD_ZOOM
            if error <= allowed:
                continue
            finding = f"'{name}' is off by up to {error:.3g}, where {allowed:.3g} is allowed"
        raise VerificationError(complaint.replace("{}", finding))


def makes_choices(outputs: Iterable[str]) -> bool:
    return any(name.endswith(_MARGIN) for name in outputs)


def decided_rows(reference: Outputs) -> NDArray[np.bool_]:
    """The images with no near tie. If there is none, all: comparing nothing would pass anything."""
    rows = ~_near_ties(reference)
    return rows if rows.any() else ~rows


def agreeing_share(reference: Outputs, candidate: Outputs, name: str) -> float | None:
    """Of the choices [N,...,values] in the output `name`, if there is one. Near ties count."""
    if name not in reference or name not in candidate:
        return None
    error = np.abs(candidate[name] - reference[name]).max(-1)
    return float((error <= TOLERANCE["fp32"]).mean())


def _boxes_differ(reference: Outputs, candidate: Outputs) -> bool:
    if "boxes" not in reference or reference["boxes"].shape != candidate["boxes"].shape:
        return False
    return not np.allclose(reference["boxes"], candidate["boxes"], rtol=0, atol=1e-5)


def _near_ties(reference: Outputs) -> NDArray[np.bool_]:
    rows = np.zeros(len(reference["logits"]), dtype=bool)
    for name, margins in reference.items():
        if name.endswith(_MARGIN):
            rows |= (np.abs(margins) <= NEAR_TIE).reshape(len(rows), -1).any(1)
    return rows


def _comparable_rows(name: str, reference: Outputs, candidate: Outputs) -> NDArray[np.bool_]:
    if name.endswith(_MARGIN):
        # Whoever wins a near tie, the lead stays small.
        return np.ones(len(reference[name]), dtype=bool)
    if name.removesuffix("s") + _MARGIN in reference:
        return ~_near_ties(reference)
    rows = decided_rows(reference)
    if name == "heatmap":
        # It belongs to the top class, which rounding may change in a near tie.
        rows &= reference["logits"].argmax(1) == candidate["logits"].argmax(1)
    return rows


def _magnitude(name: str, values: NDArray[np.float32]) -> float:
    if name.endswith("logits"):
        # An offset common to all classes changes no probability, so it must not widen the limit.
        # Below 1, errors within the tolerance barely move a probability either.
        return max(float(np.ptp(values, axis=1).max()) / 2, 1.0)
    if name.endswith(_MARGIN):
        # A difference of two scores carries their rounding, however small it is itself.
        return max(float(np.abs(values).max()), 1.0)
    return float(np.abs(values).max())
