"""What earlier formats stored still opens.

Each archive was written by the last fgvc of its format, from random weights and generated images.
`answers.json` holds what that fgvc answered.
"""

import json
import tarfile
from pathlib import Path

import pytest

import fgvc
from fgvc_export.exporting import Formats, export
from fgvc_train.request import TrainingRequest
from fgvc_train.run import Run
from fgvc_train.training import train


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_a_bundle_answers_as_before_and_a_new_export_of_its_run_names_the_same_classes(stored):
    answers = json.loads((stored / "answers.json").read_text())
    classifier = fgvc.load(stored / "bundle", runtime="cpu")
    for path, before in answers.items():
        answer, expected = classifier.classify(stored / path), before["predictions"][0]
        assert (answer.version, answer.label) == (before["version"], expected["label"])
        assert answer.probability == pytest.approx(expected["probability"], abs=1e-4)
        assert answer.unknown is None

    export(Run.open(stored / "run"), stored / "bundle", Formats(), stored / "photos")
    again = fgvc.load(stored / "bundle", runtime="cpu").classify(stored / path for path in answers)
    assert [a.label for a in again] == [a["predictions"][0]["label"] for a in answers.values()]


def test_an_unfinished_run_goes_on_with_its_own_settings(stored):
    request = TrainingRequest("dcl", stored / "photos", stored / "unfinished", resume=True)
    run = train(request)
    assert run.config.recipe == Run.open(stored / "run").config.recipe
    first, _ = json.loads(run.history_file.read_text())
    assert first["loss"] == 1
    assert run.load_model().config.backbone == "test_convnext"
