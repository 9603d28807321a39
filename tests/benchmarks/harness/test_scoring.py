from io import BytesIO

from PIL import Image

from fgvc_bench.harness import scoring


def test_random_partners_are_drawn_from_all_classes(run_of, bundle_of, monkeypatch):
    pools, pair_up = [], scoring._pair_up
    monkeypatch.setattr(scoring, "_pair_up", lambda p, r: pools.append(len(p)) or pair_up(p, r))
    scores = scoring._score_pairs(run_of("pci").photos(), bundle_of("pci"))
    assert pools == [9] * scoring.PARTNER_DRAWS + [3] * 3
    assert next(iter(scores)) == "Random partner"


def test_a_banner_is_cut_off_before_a_photo_is_uploaded(run_of):
    photos = run_of("dcl").photos().model_copy(update={"banner": 20})
    assert Image.open(BytesIO(scoring._upload(photos, photos.photos[0]))).size == (320, 220)
