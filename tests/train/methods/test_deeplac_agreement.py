"""Checking a graph whose search may break a near tie either way."""

import numpy as np
import pytest

from fgvc.bundle.agreement import agreeing_share, require_agreement
from fgvc.errors import VerificationError
from fgvc_train.methods.deeplac import DeepLac


def outputs(margins):
    random = np.random.default_rng(0)
    return {
        "logits": random.normal(size=(len(margins), 4)),
        "poses": random.random((len(margins), 2, 4)),
        "pose_margin": np.array([[0.05, margin] for margin in margins]),
    }


def check(margins, **changes):
    """Each change is a row of that output to spoil."""
    reference, candidate = outputs(margins), outputs(margins)
    for name, row in changes.items():
        candidate[name][row, 0] += 0.5
    require_agreement(reference, candidate, "fp32", "{}", choices=DeepLac.choices)
    return agreeing_share(reference, candidate, DeepLac.choices)


def test_a_near_tie_may_go_the_other_way_and_is_counted():
    assert check([0.02, 5e-4], logits=1, poses=1) == 0.75
    assert agreeing_share({}, {}, {}) is None


@pytest.mark.parametrize("name", ["logits", "poses", "pose_margin"])
def test_a_fault_in_a_clear_row_is_refused(name):
    with pytest.raises(VerificationError, match=f"'{name}' is off"):
        check([2e-3, 5e-4], **{name: 0})


def test_a_wrong_margin_is_refused_even_in_a_near_tie():
    with pytest.raises(VerificationError, match="'pose_margin' is off"):
        check([0.02, 5e-4], pose_margin=1)


def test_where_every_row_ties_the_poses_are_free_but_the_logits_are_not():
    check([0, 0], poses=0)
    with pytest.raises(VerificationError, match="'logits' is off"):
        check([0, 0], logits=0)
