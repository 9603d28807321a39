"""A run that zooms, from training to each interface. Tiny models show that the parts fit together.

That the subject is really found takes pretrained weights, in tests/test_real_photos.py.
"""

import shutil
import weakref
from base64 import b64encode
from dataclasses import replace

import httpx
import numpy as np
import pytest
from PIL import Image

import fgvc
from fgvc._support.files import write_record
from fgvc.bundle import Bundle
from fgvc_bench.harness.serving import running_server
from fgvc_export.exporting import Formats, export
from fgvc_train.errors import RunError
from fgvc_train.methods import METHODS
from fgvc_train.run import Run
from fgvc_train.training import train
from tests.support import encoded, photos_in, tiny_request, weights_of


def zoom_request(method, birds, out, **fields):
    changes = {"resize": "zoom", "first_stage_epochs": 2}
    return tiny_request(method, birds, out, changes=changes, **fields)


@pytest.fixture(scope="module")
def zoomed(birds, made_once):
    """Its budget allows any answer, so the glance gives most of them."""

    def make(path):
        run = train(zoom_request("dcl", birds, path / "run", backbone="test_vit"))
        export(run, path / "dcl", Formats(int8=True, max_drop=100))

    folder = made_once("zoomed", make)
    return Run.open(folder / "run"), Bundle.open(folder / "dcl")


@pytest.fixture(scope="module")
def scenes(birds):
    """The test photos, and some of them in a long strip and in a large photo."""
    photos = photos_in(birds / "test")
    found = [photo.read_bytes() for photo in photos]
    for photo, size in zip(photos, [(1200, 200), (200, 900), (3000, 2000)], strict=False):
        scene = Image.new("RGB", size, "white")
        scene.paste(Image.open(photo), (10, 10))
        found.append(encoded(scene, "JPEG"))
    return found


def test_the_zoom_is_reported_in_the_upload_and_is_what_the_full_model_saw(zoomed, scenes):
    classifier = fgvc.load(zoomed[1].folder, variant="fp32", cascade=False)
    for answer in classifier.classify(scenes, explain=True):
        (zoom,) = answer.regions
        assert (answer.stage, zoom.name, zoom.box) == ("full", "zoom", answer.heatmap.box)
        x1, y1, x2, y2 = zoom.box
        assert 0 <= x1 < x2 <= answer.size[0]
        assert 0 <= y1 < y2 <= answer.size[1]
    for scene, result in zip(scenes, classifier.results(scenes, classifier.route), strict=True):
        direct = fgvc.images.decode(scene, lambda *_, frame=result.picture.frame: frame)
        assert np.abs(result.picture.pixels.astype(int) - direct.pixels).mean() < 4
        np.testing.assert_allclose(classifier.embed(scene), result.embedding, atol=1e-4)


@pytest.mark.parametrize("flags", [(), pytest.param(("--workers", 2), marks=pytest.mark.slow)])
def test_the_server_glances_and_zooms_as_python_does(zoomed, scenes, flags):
    folder = zoomed[1].folder
    expected = fgvc.load(folder, variant="fp32").classify(scenes)
    assert {answer.stage for answer in expected} == {"small", "full"}
    with running_server(folder, "--variant", "fp32", *flags) as server:
        files = [("file", scene) for scene in scenes]
        results = httpx.post(f"{server.url}/classify/batch", files=files, trust_env=False).json()
    for result, answer in zip(results["results"], expected, strict=True):
        served = fgvc.Answer(**result)
        assert (served.stage, served.regions) == (answer.stage, answer.regions)
        assert served.probability == pytest.approx(answer.probability, abs=1e-4)


@pytest.mark.parametrize("zooms", [True, False])
def test_a_box_gives_the_answer_of_that_part_alone(zoomed, bundle_of, birds, zooms):
    folder = (zoomed[1] if zooms else bundle_of("dcl")).folder
    classifier = fgvc.load(folder, variant="fp32", cascade=False)
    photos = [np.asarray(Image.open(path).resize((200, 150))) for path in photos_in(birds)[::20]]
    for number, photo in enumerate(photos):
        box = 200 * number, 0, 200 * number + 200, 150
        alone, part = classifier.classify(photo), classifier.classify(np.hstack(photos), box=box)
        assert part.predictions == alone.predictions
        moved = [np.add(region.box, (box[0], 0, box[0], 0)).tolist() for region in alone.regions]
        assert [list(region.box) for region in part.regions] == moved


def test_both_stages_are_calibrated_and_measured_in_each_variant(zoomed):
    manifest = zoomed[1].manifest
    both = {(graph, variant) for graph in ("model", "small") for variant in ("fp32", "int8")}
    assert {(c.graph, c.variant) for c in manifest.calibrations if c.familiarity} == both
    assert {r.variant for r in manifest.verifications if r.graph == "cascade"} == {"fp32", "int8"}


@pytest.mark.slow
def test_with_few_held_out_photos_the_glance_only_finds_the_subject(zoomed, scenes, tmp_path):
    bundle = export(zoomed[0], tmp_path / "out", Formats(torch=True))
    assert bundle.manifest.cascade_threshold is None
    assert {answer.stage for answer in fgvc.load(bundle.folder).classify(scenes)} == {"full"}


def test_a_run_that_stopped_before_its_glance_says_so_and_resumes(zoomed, birds, tmp_path):
    run = Run.open(shutil.copytree(zoomed[0].folder, tmp_path / "run"))
    shutil.rmtree(run.folder / "small")
    request = zoom_request("dcl", birds, run.folder, backbone="test_vit")
    with pytest.raises(RunError, match="command with --resume, which"):
        export(run, tmp_path / "out", Formats())
    train(replace(request, resume=True))
    assert run.photos() == zoomed[0].photos()
    again, before = (weights_of(folder / "small") for folder in (run.folder, zoomed[0].folder))
    assert all(again[name].equal(before[name]) for name in before)


@pytest.mark.slow
@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("baseline", "dcl")])
def test_every_method_zooms_and_its_own_regions_lie_in_the_zoom(method, birds, scenes, tmp_path):
    run = train(zoom_request(method, birds, tmp_path / "run"))
    classifier = fgvc.load(export(run, tmp_path / "out", Formats()).folder)
    answers = classifier.classify(scenes)
    if "pair" in classifier.runtimes:
        pair = classifier.classify_pair(*scenes[-2:])
        assert [answer.regions for answer in pair] == [answer.regions for answer in answers[-2:]]
    for zoom, *own in (answer.regions for answer in answers):
        assert tuple(region.name for region in own) == classifier.manifest.regions
        for region in own:
            assert min(np.subtract(region.box, zoom.box) * (1, 1, -1, -1)) >= -1


def test_the_inference_protocol_tells_the_zoom(zoomed, scenes):
    (expected,) = fgvc.load(zoomed[1].folder, cascade=False).classify(scenes[-1]).regions
    image = {
        "name": "image",
        "datatype": "BYTES",
        "shape": [1],
        "data": [b64encode(scenes[-1]).decode()],
    }
    request = {"inputs": [image], "outputs": [{"name": "zoom"}]}
    with running_server(zoomed[1].folder) as server:
        response = httpx.post(f"{server.url}/v2/models/dcl/infer", json=request, trust_env=False)
    assert response.json()["outputs"][0]["data"] == pytest.approx(expected.box, abs=0.501)


def test_only_some_of_a_callers_large_images_are_alive_at_once(zoomed, monkeypatch):
    monkeypatch.setattr("fgvc.classifier._PORTION_BYTES", 5 * 300 * 400 * 3)
    given, alive = [], []

    def frames():
        for _ in range(40):
            alive.append(sum(image() is not None for image in given))
            given.append(weakref.ref(frame := np.zeros((300, 400, 3), np.uint8)))
            yield frame

    assert len(fgvc.load(zoomed[1].folder).classify(frames())) == 40
    assert max(alive) <= 12


def test_a_photo_of_a_few_pixels_has_a_zoom_that_is_not_empty(zoomed):
    classifier = fgvc.load(zoomed[1].folder, cascade=False)
    random = np.random.default_rng(0)
    images = [
        random.integers(256, size=(h, w, 3), dtype=np.uint8)
        for h in (1, 2, 3, 50)
        for w in (1, 2, 7)
    ]
    for answer in classifier.classify(images):
        x1, y1, x2, y2 = answer.regions[0].box
        assert min(x2 - x1, y2 - y1) >= 1


@pytest.mark.slow
def test_adding_int8_keeps_the_other_variants_threshold(zoomed, tmp_path):
    out = tmp_path / "out"
    manifest = export(zoomed[0], out, Formats(max_drop=100)).manifest
    write_record(out / "manifest.json", manifest.model_copy(update={"cascade_threshold": 123}))
    added = export(zoomed[0], out, Formats(int8=True)).manifest
    assert added.int8_threshold < added.cascade_threshold == 123
