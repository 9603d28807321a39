from collections import Counter

import pytest

from fgvc_train.engine.schedule import create_optimizer, plan
from fgvc_train.methods.base import Phase
from tests.support import FAMILIES, build


def test_phases_share_the_steps_and_each_gets_at_least_one():
    first, second = Phase("first", 3, [], None), Phase("second", 1, [], None)
    steps = plan([first, second, first, second], 404)
    assert Counter(step.phase.name for step in steps) == {"first": 302, "second": 102}
    assert sum(step.begins_phase for step in steps) == 4
    progress = [step.progress for step in steps if step.phase is second]
    assert progress == pytest.approx([(index + 0.5) / 102 for index in range(102)])
    assert len(plan([first, second, first], 2)) == 3


@pytest.mark.parametrize("backbone", FAMILIES)
def test_earlier_layers_learn_more_slowly_and_frozen_ones_not_at_all(backbone):
    model = build("baseline", backbone, lr=1, head_lr_factor=3, first_lr_factor=0.01, frozen=0.3)
    groups = create_optimizer(model.phases()[0], model.config.recipe).param_groups
    rates = {weight: group["lr"] for group in groups for weight in group["params"]}
    in_order = [rates.get(weight, 0) for weight in model.backbone.parameters()]
    assert in_order == sorted(in_order)
    assert in_order[0] == 0
    assert 0.01 < min(filter(None, in_order)) < in_order[-1] <= 1
    assert rates[model.head.weight] == 3
