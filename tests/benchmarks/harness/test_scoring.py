from io import BytesIO

from PIL import Image

from fgvc.answers import Answer, Region
from fgvc.bundle import Bundle
from fgvc_bench.harness import scoring


def test_random_partners_are_drawn_from_all_classes(run_of, bundle_of, monkeypatch):
    pools, pair_up = [], scoring._pair_up
    monkeypatch.setattr(scoring, "_pair_up", lambda p, r: pools.append(len(p)) or pair_up(p, r))
    scores = scoring._score_pairs(run_of("pci").photos(), bundle_of("pci"))
    assert pools == [9] * scoring.PARTNER_DRAWS + [3] * 3
    assert next(iter(scores)) == "Random partner"


def test_regions_are_scored_under_their_own_names_after_a_zoom(zoom):
    manifest = zoom.bundle.manifest.model_copy(update={"regions": ("head",)})
    photos = zoom.run.photos()
    photo = photos.split("test")[0].model_copy(update={"box": (0, 0, 10, 10)})
    regions = [Region(name="zoom", box=(0, 0, 20, 10)), Region(name="head", box=(0, 0, 10, 10))]
    answer = Answer.model_construct(regions=regions, size=(100, 100))
    rows = scoring._score_regions(photos.holding([photo]), [answer], Bundle(None, manifest))
    assert [(row["Region"], row["IoU"]) for row in rows] == [("zoom", 0.5), ("head", 1)]


def test_a_banner_is_cut_off_before_a_photo_is_uploaded(run_of):
    photos = run_of("dcl").photos().model_copy(update={"banner": 20})
    assert Image.open(BytesIO(scoring._upload(photos, photos.photos[0]))).size == (320, 220)
