import numpy as np
import pytest

from fgvc import VerificationError
from fgvc.agreement import require_agreement

LOGITS = np.tile(np.float32([5, 0, -5]), (5, 1))
BOXES = np.full((5, 1, 4), 0.5, np.float32)
ONE_IMAGE = np.eye(5, 1, dtype=np.float32)


def agrees(precision, logit_error, box_error=0.0, offset=0):
    reference = {"logits": LOGITS + offset, "boxes": BOXES}
    candidate = {"logits": LOGITS + offset + logit_error, "boxes": BOXES + box_error}
    try:
        require_agreement(reference, candidate, precision, "{}")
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


def test_only_fp16_zooms_that_moved_slightly_excuse_an_odd_image():
    assert agrees("fp16", 0.5 * ONE_IMAGE, box_error=4e-4)
    assert not agrees("fp16", ONE_IMAGE, box_error=4e-4)
    assert not agrees("fp16", 0.5, box_error=4e-4)
    assert not agrees("fp16", 0, box_error=0.05 * ONE_IMAGE[..., None])
    assert not agrees("fp32", 0.01 * ONE_IMAGE, box_error=4e-4)
