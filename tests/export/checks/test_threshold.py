"""On a simulated model, whose loss on new photos can be known exactly."""

import numpy as np
import pytest

from fgvc_export.checks.threshold import choose_threshold


def world(random, photos, views=1):
    """A calibrated model's logits, a first stage that is a noisy copy of it, and the labels."""
    typical = random.normal(size=(photos, 1, 10)) * 3.5
    labels = (typical + random.gumbel(size=typical.shape)).argmax(2)
    full = typical.repeat(views, 1)
    # A photo's views share most of their error.
    small = full + 0.9 * random.normal(size=typical.shape) + 0.45 * random.normal(size=full.shape)
    return small, full, labels


def leads(logits):
    return np.diff(np.sort(logits)[..., -2:])[..., 0]


@pytest.mark.parametrize("overconfidence", [0.3, 3])
@pytest.mark.parametrize(("photos", "views"), [(90, 6), (1000, 1)])
def test_the_budget_holds_on_new_photos_nine_times_in_ten(photos, views, overconfidence):
    random = np.random.default_rng(0)
    new_small, new_full, new_labels = world(random, 100_000)
    lost = (new_full.argmax(2) == new_labels).astype(int) - (new_small.argmax(2) == new_labels)
    new_leads, drops, shares = leads(new_small), [], []
    for _ in range(40):
        small, full, labels = world(random, photos, views)
        full = full * overconfidence
        sure = new_leads > choose_threshold(leads(small), small, full, full, labels, max_drop=1)
        drops.append(100 * (lost * sure).mean())
        shares.append(sure.mean())
    assert np.mean(np.array(drops) > 1) <= 0.1
    assert np.mean(shares) > 0.4


def test_a_few_photos_without_any_loss_prove_nothing():
    _, full, labels = world(np.random.default_rng(0), 20, views=6)
    assert choose_threshold(leads(full), full, full, full, labels, max_drop=1) == np.inf
    assert choose_threshold(leads(full), full, full, full, labels, max_drop=5) < np.inf


def test_what_int8_costs_is_taken_from_the_cascades_budget():
    random = np.random.default_rng(0)
    small, full, labels = world(random, 5000)
    int8 = full + random.normal(size=full.shape) * 0.4
    alone = choose_threshold(leads(small), small, full, full, labels, max_drop=1.5)
    assert choose_threshold(leads(small), small, int8, full, labels, max_drop=1.5) > alone
