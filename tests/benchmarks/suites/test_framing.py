import json

import pytest

import fgvc
from fgvc_bench.cli import framing
from tests.support import photos_in, write_photos


def test_each_version_of_the_test_photos_is_scored(zoom, birds, tmp_path):
    scene = write_photos(tmp_path, "scene.png", size=(300, 200)) / "scene.png"
    framing(zoom.bundle.folder, birds, [scene], "fp32", tmp_path / "out")
    (section,) = json.loads((tmp_path / "out/framing.json").read_text())["sections"]
    assert [row["Photos"] for row in section["rows"]] == ["As they are", "Far", "Wide", "Tall"]
    assert "Each of 9 photos" in section["notes"][0]

    photos = photos_in(birds / "test")
    answers = fgvc.load(zoom.bundle.folder, variant="fp32").classify(photos)
    right = sum(a.label == photo.parent.name for a, photo in zip(answers, photos, strict=True))
    assert section["rows"][0]["Top-1 %"] == pytest.approx(100 * right / 9)
