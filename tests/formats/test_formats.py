"""What earlier formats stored still opens.

Each archive was written by the last fgvc of its format, from random weights and generated images.
`answers.json` holds what that fgvc answered: with no flags up to format 3, and then in FP32, since
bf16 and OpenVINO's INT8 differ between CPUs. Formats 3 and 4 changed only bundles, and those have
every variant that a machine without a GPU could export.
Format 5 comes with a run of format 3, which zooms.
"""

import json
import tarfile
from pathlib import Path

import pytest

import fgvc
from fgvc_export.exporting import Formats, export
from fgvc_train.config.request import TrainingRequest
from fgvc_train.run import Run
from fgvc_train.training import train

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_a_bundle_answers_as_before(stored):
    answers = json.loads((stored / "answers.json").read_text())
    (variant,) = {before.get("variant", "auto") for before in answers.values()}
    classifier = fgvc.load(stored / "bundle", device="cpu", variant=variant)
    for path, before in answers.items():
        answer, expected = classifier.classify(stored / path), before["predictions"][0]
        assert (answer.version, answer.label) == (before["version"], expected["label"])
        assert answer.probability == pytest.approx(expected["probability"], abs=1e-4)
        assert answer.unknown is before.get("unknown")
        assert answer.model_dump(mode="json")["regions"] == before["regions"]


@pytest.mark.parametrize("stored", ARCHIVES[:2], indirect=True, ids=lambda path: path.name)
def test_a_new_export_of_a_run_names_the_same_classes(stored):
    answers = json.loads((stored / "answers.json").read_text())
    export(Run.open(stored / "run"), stored / "bundle", Formats(), stored / "photos")
    again = fgvc.load(stored / "bundle", runtime="cpu").classify(stored / path for path in answers)
    assert [a.label for a in again] == [a["predictions"][0]["label"] for a in answers.values()]


@pytest.mark.slow
@pytest.mark.parametrize("stored", ARCHIVES[4:5], indirect=True, ids=lambda path: path.name)
def test_a_run_that_zooms_exports_to_the_same_model(stored):
    again = export(Run.open(stored / "run"), stored / "again", Formats(), stored / "photos")
    assert again.manifest.version == fgvc.load(stored / "bundle").manifest.version


@pytest.mark.slow
@pytest.mark.parametrize("stored", ARCHIVES[2:3], indirect=True, ids=lambda path: path.name)
def test_adding_to_a_calibrated_bundle_keeps_its_files_and_answers(stored):
    out, photos = stored / "bundle", sorted(stored.glob("photos/*/*"))
    before = {path: path.read_bytes() for path in out.iterdir() if path.suffix != ".json"}
    answers = fgvc.load(out, device="cpu").classify(photos)
    (out / "model.fp16.onnx").unlink()
    del before[out / "model.fp16.onnx"]
    export(Run.open(stored / "run"), out, Formats(fp16=True))
    assert before == {path: path.read_bytes() for path in before}
    assert fgvc.load(out, device="cpu").classify(photos) == answers
    assert fgvc.load(out, runtime="cpu", variant="fp16").classify(photos[0]).variant == "fp16"


@pytest.mark.parametrize("stored", ARCHIVES[:2], indirect=True, ids=lambda path: path.name)
def test_an_unfinished_run_goes_on_with_its_own_settings(stored):
    request = TrainingRequest("dcl", stored / "photos", stored / "unfinished", resume=True)
    run = train(request)
    assert run.config.recipe == Run.open(stored / "run").config.recipe
    first, _ = json.loads(run.history_file.read_text())
    assert first["loss"] == 1
    assert run.load_model().config.backbone == "test_convnext"
