import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fgvc import ImageError
from fgvc.images import overview
from fgvc.images.framing import Box, Frame, tiles, zoom_on
from fgvc.images.overview import MOST_INPUTS_HELD, Overview
from tests.support import encoded

sides, shares = st.integers(1, 30_000), st.floats(0, 1)


@given(sides, sides, shares, shares)
def test_a_few_tiles_cover_a_photo_of_any_shape(width, height, across, down):
    found = tiles(Box(0, 0, width, height))
    x, y, slack = across * width, down * height, 1e-6
    assert len(found) <= 8
    assert any(a - slack <= x <= c + slack and b - slack <= y <= d + slack for a, b, c, d in found)
    if max(width, height) <= 10 * min(width, height):
        assert all(max(tile.size) <= 1.801 * min(tile.size) for tile in found)


@given(sides, sides, shares, shares, st.floats(0.01, 2))
def test_a_zoom_stays_in_the_photo_and_holds_the_subjects_centre(width, height, x, y, side):
    bounds = Box(0, 0, width, height)
    subject = bounds.part(Box.around(x, y, side, side))
    zoom = zoom_on(subject, bounds)
    assert zoom.within(bounds) == pytest.approx(zoom)
    assert Box(*subject.centre, *subject.centre).within(zoom).size == pytest.approx(
        (0, 0), abs=1e-6
    )
    assert max(zoom.size) <= 1.801 * min(zoom.size)


def test_an_overview_is_decoded_again_only_for_detail_that_it_lacks(monkeypatch):
    stripes = np.zeros((3000, 4000, 3), np.uint8)
    stripes[:, np.arange(4000) // 4 % 2 == 1] = 255
    photo, calls = Overview.of(encoded(stripes, "JPEG"), 168, None, None), []
    assert photo.picture.pixels.size <= 3 * MOST_INPUTS_HELD * 168**2
    decode = overview.decode
    monkeypatch.setattr(overview, "decode", lambda *words: calls.append(1) or decode(*words))
    (wide,) = photo.cut([Frame(Box(500, 0, 3500, 3000), 168, 168)], None)
    assert (len(calls), wide.pixels.shape) == (0, (168, 168, 3))
    near = photo.cut([Frame(Box(x, 800, x + 168, 968), 168, 168) for x in (2000, 2400)], None)
    assert len(calls) == 1
    for picture in near:
        assert np.abs(picture.pixels - stripes[800:968, 2000:2168].astype(int)).mean() < 8


def test_nothing_outside_a_callers_box_is_seen():
    pixels = np.full((300, 400, 3), 255, np.uint8)
    pixels[100:200, 50:100] = 0
    photo = Overview.of(pixels, 32, Box(50, 100, 100, 200), None)
    (padded,) = photo.cut([Frame(Box(25, 100, 125, 200), 32, 32)], None)
    assert set(np.unique(padded.pixels)) == {0, 128}


@pytest.mark.parametrize("box", [(500, 0, 600, 50), (-9, -9, 1, 1)])
def test_a_box_that_holds_next_to_nothing_is_refused(box):
    with pytest.raises(ImageError, match="too little of this 400 x 300 photo"):
        Overview.of(np.zeros((300, 400, 3), np.uint8), 32, Box.checked(box), None)
