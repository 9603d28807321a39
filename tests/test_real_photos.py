"""The defaults on real photos, with the pretrained weights, which are downloaded."""

import numpy as np
import pytest
from PIL import Image, ImageOps

import fgvc
from fgvc_export.exporting import Formats, export
from fgvc_train.config.request import TrainingRequest
from fgvc_train.training import train

pytestmark = pytest.mark.slow


def strip_with(path, left):
    strip = Image.new("RGB", (1200, 200), "white")
    strip.paste(ImageOps.fit(Image.open(path).convert("RGB"), (200, 200)), (left, 0))
    return strip


def test_a_bird_at_one_end_of_a_strip_is_learnt_and_then_found_anywhere(real_data, tmp_path):
    unseen = []
    for folder in sorted((real_data / "cub30/images").iterdir())[::8]:
        paths = sorted(folder.glob("*.jpg"))
        (tmp_path / "data" / folder.name).mkdir(parents=True)
        for path in paths[:12]:
            strip_with(path, 100).save(tmp_path / "data" / folder.name / path.name)
        unseen += paths[12:20]
    request = TrainingRequest("dcl", tmp_path / "data", tmp_path / "run", changes={"epochs": 1})
    classifier = fgvc.load(export(train(request), tmp_path / "dcl", Formats()).folder)

    lefts = np.random.default_rng(0).integers(1000, size=len(unseen)).tolist()
    answers = classifier.classify(map(strip_with, unseen, lefts))
    assert np.mean([a.label == p.parent.name for a, p in zip(answers, unseen, strict=True)]) > 0.85
    centres = np.array([np.mean(answer.regions[0].box[::2]) for answer in answers])
    assert np.mean(np.abs(centres - 100 - lefts) < 100) > 0.9
