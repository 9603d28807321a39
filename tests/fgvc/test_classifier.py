import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import fgvc
from fgvc.answers import StageResult, answer
from fgvc.images import decode
from fgvc.images.framing import Preprocessing
from tests.support import photos_in


@pytest.fixture(scope="module")
def classifier(bundle_of):
    with fgvc.load(bundle_of("dcl").folder, runtime="cpu") as loaded:
        yield loaded


@pytest.fixture
def copy(bundle_of, tmp_path):
    return shutil.copytree(bundle_of("dcl").folder, tmp_path / "copy")


def edit_manifest(folder, change):
    path = folder / "manifest.json"
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))


def test_an_answer_ranks_the_labels_by_probability(classifier, birds):
    result = classifier.classify(photos_in(birds)[0], top_k=99)
    probabilities = [prediction.probability for prediction in result.predictions]
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1)
    assert {p.label for p in result.predictions} == {
        path.name for path in (birds / "test").iterdir()
    }
    assert all(classifier.labels[p.index] == p.label for p in result.predictions)
    assert (result.model, result.label) == ("dcl", result.predictions[0].label)


def test_paths_bytes_images_and_arrays_agree(classifier, birds):
    path = photos_in(birds)[0]
    sources = [path, str(path), path.read_bytes(), Image.open(path), np.asarray(Image.open(path))]
    probabilities = [classifier.classify(source).probability for source in sources]
    assert probabilities == pytest.approx(probabilities[:1] * 5, abs=1e-5)


def test_a_list_or_generator_gives_answers_in_order(classifier, birds):
    paths = photos_in(birds)[:23]
    singly = [classifier.classify(path).probability for path in paths]
    assert len(set(singly)) == 23
    for images in paths, iter(paths):
        together = [result.probability for result in classifier.classify(images)]
        assert together == pytest.approx(singly, abs=1e-6)
    assert classifier.classify([]) == []


def test_a_bad_file_in_a_list_is_named(classifier, birds, tmp_path):
    (tmp_path / "notes.jpg").write_text("no image")
    with pytest.raises(fgvc.ImageError, match=r"notes\.jpg"):
        classifier.classify([photos_in(birds)[0], tmp_path / "notes.jpg"])


def test_boxes_are_in_pixels_of_the_photo_and_stay_inside_it(classifier):
    manifest = classifier.manifest.model_copy(update={"regions": ("inner", "outer")})
    picture = decode(
        np.zeros((100, 300, 3), np.uint8), Preprocessing(size=16, crop_fraction=0.8).frame
    )
    row = {"logits": np.zeros(3), "boxes": np.array([[0, 0.25, 0.5, 1], [-9, -9, 9, 9]])}
    result = StageResult("full", row, picture, False, 1, None, "fp32")
    regions = answer("name", manifest, result, 1, False).regions
    assert [region.box for region in regions] == [(110, 30, 150, 90), (0, 0, 300, 100)]


def test_the_library_and_the_server_import_no_torch_and_silence_telemetry(bundle_of, birds):
    program = f"""
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
seen = []
def note(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        seen.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(note)
import fgvc_serve.cli, fgvc_serve.processes.server, fgvc
fgvc.load({str(bundle_of("dcl").folder)!r}).classify({str(photos_in(birds)[0])!r})
print(seen[0], [name for name in ("torch", "timm", "fgvc_train") if name in sys.modules])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "1 []\n", result.stderr


def test_a_changed_file_is_refused(copy):
    with (copy / "model.onnx").open("r+b") as file:
        file.seek(100_000)
        file.write(b"flip")
    with pytest.raises(fgvc.BundleError, match="damaged or changed"):
        fgvc.load(copy, runtime="cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=99, novel=1), "Upgrade fgvc"),
        (lambda manifest: manifest["labels"].pop(), "one logit per label"),
        (lambda manifest: manifest["files"].update({"../model.onnx": "0"}), "damaged"),
        (lambda manifest: manifest["files"].pop("model.onnx"), "has no hash"),
        (lambda manifest: manifest.clear(), "damaged"),
        (lambda manifest: manifest.update(format_version=3, graphs=[]), "damaged"),
        (lambda manifest: manifest.update(labels=["a", "b", "a"]), "'a' stands more than once"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(copy, change, message):
    edit_manifest(copy, change)
    with pytest.raises(fgvc.BundleError, match=message):
        fgvc.load(copy)


def test_a_missing_variant_says_how_to_get_it(copy):
    edit_manifest(
        copy, lambda m: m["graphs"]["model"].update(variants=m["graphs"]["model"]["variants"][:1])
    )
    with pytest.raises(fgvc.BundleError, match="--fp16"):
        fgvc.load(copy, runtime="cpu", variant="fp16")
    with pytest.raises(fgvc.BundleError, match="--variant fp32, or export it again with --int8"):
        fgvc.load(copy, variant="int8")


@pytest.mark.parametrize(
    "options",
    [{"runtime": "onnx"}, {"variant": "int4"}, {"device": "tpu"}, {"max_batch": 0}],
    ids=str,
)
def test_a_bad_option_is_named(bundle_of, options):
    with pytest.raises(fgvc.FgvcError, match=next(iter(options))):
        fgvc.load(bundle_of("dcl").folder, **options)
