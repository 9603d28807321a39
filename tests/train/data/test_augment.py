import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from fgvc.images import decode
from fgvc_train.data.augment import plain_view, random_view
from tests.support import build

CONFIGS = [build("baseline", size=64, resize=resize).config for resize in ("crop", "squash", "pad")]


@given(st.sampled_from(CONFIGS), st.integers(0, 999), st.sampled_from([(300, 200), (90, 120)]))
def test_a_views_transform_says_where_a_point_of_the_photo_went(config, seed, size):
    width, height = size
    photo = np.zeros((height, width, 3), np.uint8)
    x, y = width // 2 + 4, height // 2 - 3
    photo[y - 4 : y + 4, x - 4 : x + 4, 0] = 255
    random = np.random.default_rng(seed)
    for view in (
        plain_view(decode(photo, config.preprocessing.frame)),
        random_view(photo, None, config, random),
    ):
        redness = view.pixels[..., 0].astype(float) - view.pixels[..., 1]
        expected = 64 * view.transform @ (x / width, y / height, 1)
        assume(expected.min() > 6 and expected.max() < 58)  # The crop may miss the point.
        centre = (np.indices((64, 64))[::-1] * redness).sum((1, 2)) / redness.sum() + 0.5
        np.testing.assert_allclose(centre, expected, atol=0.6)
