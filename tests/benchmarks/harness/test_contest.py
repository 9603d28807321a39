from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from fgvc.bundle.probes import probe_images
from fgvc.errors import FgvcError
from fgvc_bench.harness.contest import Exported, trained_contest
from fgvc_bench.harness.uploads import enlarged
from fgvc_train.run import Run
from tests.support import encoded


def test_a_peer_that_does_not_fit_is_refused_with_the_remedy(zoom, run_of, bundle_of, monkeypatch):
    crop = Exported(run_of("dcl"), bundle_of("dcl"))
    with pytest.raises(FgvcError, match=r"(?s)zooms.*fgvc-train .* --resize crop.*--peer-bundle"):
        trained_contest(zoom, None, None)
    with pytest.raises(FgvcError, match="was trained with --resize zoom"):
        trained_contest(zoom, zoom, None)
    with pytest.raises(FgvcError, match="Leave out --peer-run"):
        trained_contest(crop, crop, None)
    with pytest.raises(FgvcError, match=r"has no INT8 variant.*fgvc-export --run"):
        trained_contest(zoom, crop, "int8")
    with pytest.raises(FgvcError, match="was not exported from"):
        Exported.open(crop.run.folder, zoom.bundle.folder)
    other = replace(crop.run, config=crop.run.config.model_copy(update={"labels": ("a", "b")}))
    with pytest.raises(FgvcError, match="has other classes"):
        trained_contest(zoom, crop._replace(run=other), None)

    photos = crop.run.photos()
    leaked = photos.model_copy(update={"inherited": (photos.split("test")[0].digest,)})
    monkeypatch.setattr(Run, "photos", lambda _: leaked)
    with pytest.raises(FgvcError, match="trained on photos that it would be scored on"):
        trained_contest(zoom, crop, None)


def test_an_enlarged_photo_keeps_its_shape_and_content_and_gains_grain():
    (pixels,) = probe_images(1, 100, 300)
    (body,) = enlarged([encoded(pixels)])
    large = Image.open(BytesIO(body))
    assert large.size == (2000, 6000)
    assert np.abs(np.array(large.reduce(20), float) - pixels).mean() < 3
    assert len(body) > 1_500_000
