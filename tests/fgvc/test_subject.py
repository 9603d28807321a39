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
        step = step.after([{"subject": np.log((m + 1e-4) / (1 - m + 1e-4))} for m in maps])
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
    assert np.prod(found.focus.within(subject).size) > 0.6 * side**2
    assert max(found.focus.size) < 2.5 * side


def test_a_close_up_and_a_texture_take_one_glance():
    bounds = Box(0, 0, 500, 375)
    assert search(bounds, covered_by(Box(100, 50, 350, 300)))[1] == 1
    found, glances = search(bounds, lambda _: 0.55)
    assert (glances, found.focus.within(bounds)) == (1, bounds)


@pytest.mark.parametrize("chance", [0.01, np.nan])
def test_where_nothing_is_found_the_whole_photo_is_the_subject(chance):
    bounds, random = Box(0, 0, 500, 375), np.random.default_rng(0)
    found, _ = search(bounds, lambda _: chance * random.random() ** 20)
    assert found.focus.within(bounds) == bounds


def test_the_zoom_leans_towards_the_part_of_the_subject_that_gets_attention():
    subject, attention = np.full((8, 8), -9.0), np.full((8, 8), 0.01)
    subject[2:6, 1:7], attention[2:4, 5:7], attention[7, 0] = 9, 0.03, 0.4
    found = Search.of(Box(0, 0, 800, 800)).after([{"subject": subject, "attention": attention}])
    assert found.box.centre == pytest.approx((400, 400))
    assert 480 < found.focus.centre[0] < 600
    assert 300 < found.focus.centre[1] < 380
