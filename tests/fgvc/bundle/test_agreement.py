import numpy as np
import pytest

from fgvc import VerificationError
from fgvc.bundle.agreement import require_agreement

LOGITS = np.tile(np.float32([5, 0, -5]), (5, 1))
BOXES = np.full((5, 1, 4), 0.5, np.float32)
CHOICES = {"poses": "pose_margin"}
ONE_IMAGE = np.eye(5, 1, dtype=np.float32)


def agrees(precision, logit_error, box_error=0.0, offset=0, rerun=None):
    reference = {"logits": LOGITS + offset, "boxes": BOXES}
    candidate = {"logits": LOGITS + offset + logit_error, "boxes": BOXES + box_error}
    try:
        require_agreement(reference, candidate, precision, "{}", rerun)
    except VerificationError:
        return False
    return True


def test_the_limit_follows_the_precision_and_the_spread_of_the_logits():
    assert agrees("fp32", 0.004)
    assert not agrees("fp32", 0.006)
    assert not agrees("fp32", 0.006, offset=100)
    assert agrees("fp16", 0.14)
    assert not agrees("fp16", 0.16 * ONE_IMAGE)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_values_that_are_not_finite_never_agree(fault):
    assert not agrees("fp16", fault)


def test_only_the_reference_at_the_same_boxes_excuses_an_odd_image():
    def explaining(row, regions):
        return {"logits": regions["logits"], "boxes": BOXES[:1]}

    def unmoved(row, regions):
        return {"logits": LOGITS[:1], "boxes": BOXES[:1]}

    assert agrees("fp16", ONE_IMAGE, box_error=4e-4, rerun=explaining)
    assert not agrees("fp16", 0.16 * ONE_IMAGE, box_error=4e-4, rerun=unmoved)
    assert not agrees("fp16", 0, box_error=0.05 * ONE_IMAGE[..., None], rerun=explaining)


def test_what_follows_a_near_tie_is_compared_at_the_candidates_choice():
    margins = np.float32([[0], [1], [1], [1], [1]])
    reference = {"logits": LOGITS, "poses": BOXES, "pose_margin": margins}
    candidate = reference | {"logits": LOGITS + ONE_IMAGE, "poses": BOXES + ONE_IMAGE[..., None]}
    first = {name: values[:1] for name, values in reference.items()}
    require_agreement(
        reference, candidate, "fp32", "{}", lambda *_: first | {"logits": LOGITS[:1] + 1}, CHOICES
    )
    with pytest.raises(VerificationError, match="'logits' is off"):
        require_agreement(reference, candidate, "fp32", "{}", lambda *_: first, CHOICES)
