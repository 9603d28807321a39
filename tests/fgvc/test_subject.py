"""The search, with a stand-in for the glance: it sees a cell as far as the subject covers it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fgvc.images.framing import Box
from fgvc.subject import Search

shares = st.floats(0, 1)


def search(bounds, chance_of):
    step, glances = Search.of(bounds), 0
    while isinstance(step, Search):
        glances += len(step.boxes)
        cells = [
            [Box(x, y, x + 1, y + 1).shares_of(Box(0, 0, 8, 8)) for x in range(8)] for y in range(8)
        ]
        maps = np.array(
            [[[chance_of(b.part(c)) for c in row] for row in cells] for b in step.boxes]
        )
        step = step.after(np.log((maps + 1e-4) / (1 - maps + 1e-4)))
    return step, glances


def covered_by(subject):
    return lambda cell: np.prod(np.clip(cell.within(subject).size, 0, None)) / np.prod(cell.size)


@given(
    st.sampled_from([(1500, 1125), (1920, 1080), (2400, 400), (500, 1500)]),
    shares,
    shares,
    st.floats(0.1, 0.9),
)
def test_a_subject_is_found_anywhere_in_a_photo_of_any_shape(size, across, down, share):
    side = share * min(size)
    left, top = across * (size[0] - side), down * (size[1] - side)
    subject = Box(left, top, left + side, top + side)
    found, _ = search(Box(0, 0, *size), covered_by(subject))
    assert np.prod(found.box.within(subject).size) > 0.6 * side**2
    assert max(found.box.size) < 2.5 * side


def test_a_close_up_and_a_texture_take_one_glance():
    bounds = Box(0, 0, 500, 375)
    assert search(bounds, covered_by(Box(100, 50, 350, 300)))[1] == 1
    found, glances = search(bounds, lambda _: 0.55)
    assert (glances, found.box.within(bounds)) == (1, bounds)


@pytest.mark.parametrize("chance", [0.01, np.nan])
def test_where_nothing_is_found_the_whole_photo_is_the_subject(chance):
    bounds, random = Box(0, 0, 500, 375), np.random.default_rng(0)
    found, _ = search(bounds, lambda _: chance * random.random() ** 20)
    assert found.box.within(bounds) == bounds
