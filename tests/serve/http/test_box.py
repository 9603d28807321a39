"""`box=` on a real server process, with one worker and with two."""

from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from fgvc_bench.harness.serving import running_server
from tests.serve.helpers import assert_same, connect, files, library
from tests.support import encoded, photos_in

BOX = 350, 260, 610, 460
TEXT = ",".join(map(str, BOX))


@pytest.fixture(scope="module")
def bundles(zoom_bundle, bundle_of):
    return {"zoom": zoom_bundle, "crop": bundle_of("racnn")}


@pytest.fixture(scope="module", params=[1, 2], ids=lambda workers: f"{workers} workers")
def client(request, bundles):
    named = (f"{name}={bundle.folder}" for name, bundle in bundles.items())
    flags = "--workers", request.param, "--runtime", "cpu"
    with running_server(*named, *flags) as server, connect(server) as connection:
        yield connection


@pytest.fixture(scope="module")
def scene(birds):
    """Four birds in 640 x 480 pixels. The box holds the last."""
    a, b, c, d = (np.asarray(Image.open(path)) for path in photos_in(birds)[::11][:4])
    return np.vstack([np.hstack([a, b]), np.hstack([c, d])])


def post(client, content, route="/classify", **query):
    return client.post(route, params=query, content=content).raise_for_status().json()


@pytest.mark.parametrize("model", ["zoom", "crop"])
def test_every_route_gives_the_librarys_answer(client, bundles, scene, model):
    classifier, upload = library(bundles[model]), encoded(scene, "JPEG")
    expected = classifier.classify(upload, explain=True, box=BOX)
    query = {"model": model, "box": TEXT}
    batch = client.post("/classify/batch", params=query, files=files(upload, upload))
    assert_same(post(client, upload, explain=True, **query), expected)
    for served in batch.json()["results"]:
        assert_same(served, expected.model_copy(update={"heatmap": None}))
    embedding = post(client, upload, "/embed", **query)["embedding"]
    assert embedding == pytest.approx(classifier.embed(upload, box=BOX), abs=1e-5)
    assert embedding != pytest.approx(classifier.embed(upload), abs=1e-5)


@pytest.mark.parametrize("model", ["zoom", "crop"])
def test_the_answer_is_the_cropped_photos_in_the_uploads_coordinates(client, scene, model):
    x1, y1, x2, y2 = BOX
    boxed = post(client, encoded(scene), model=model, explain=True, box=TEXT)
    cropped = post(client, encoded(scene[y1:y2, x1:x2]), model=model, explain=True)
    assert (boxed["size"], cropped["size"]) == ([640, 480], [260, 200])
    for ours, theirs in zip(boxed["predictions"], cropped["predictions"], strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)
    names = [region["name"] for region in boxed["regions"]]
    assert names == ["zoom"] * (model == "zoom") + ["scale2", "scale3"]
    parts = ([answer["heatmap"], *answer["regions"]] for answer in (boxed, cropped))
    for ours, theirs in zip(*parts, strict=True):
        assert ours["box"] == pytest.approx(np.add(theirs["box"], [x1, y1, x1, y1]), abs=1)


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, 1), (8, -1)])
def test_a_box_is_in_the_upright_photo(client, scene, orientation, quarter_turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.rot90(scene, quarter_turns)
    expected = post(client, encoded(scene), box=TEXT)
    assert post(client, encoded(stored, exif=exif), box=TEXT) == expected
    jpeg = encoded(stored, "JPEG", exif=exif)
    upright = encoded(np.rot90(np.asarray(Image.open(BytesIO(jpeg))), -quarter_turns))
    ours, theirs = (post(client, c, "/embed", box=TEXT)["embedding"] for c in (jpeg, upright))
    assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("350,260,9999,1e300", "350,260,640,480"),
        ("-50,-1e300,300,200", "0,0,300,200"),
        ("349.8, 260.2, 610.4, 459.6", TEXT),
    ],
)
def test_a_box_is_clipped_to_the_photo_and_rounded(client, scene, given, meant):
    upload = encoded(scene)
    assert post(client, upload, box=given) == post(client, upload, box=meant)


@pytest.mark.parametrize("route", ["/classify", "/classify/batch", "/embed"])
def test_a_malformed_box_is_told_the_form(client, uploads, route):
    wrong = "", "1,2,3", "1,2,30,40,5", "a,b,c,d", "[1,2,30,40]", "1 2 30 40", "1,2,,40"
    wrong += "nan,0,90,90", "0,0,90,nan", "0,0,inf,90", "90,0,10,90", "0,90,90,10", "9,9,9,9"
    wrong += "0.1,0.2,0.8,0.9", "0,0,1,1"
    for text in wrong:
        response = client.post(route, params={"box": text}, files=files(uploads[0]))
        assert (response.status_code, response.json()["code"]) == (422, "bad_query"), text
        assert "x1,y1,x2,y2" in response.json()["detail"]


@pytest.mark.parametrize("route", ["/classify", "/embed"])
def test_a_box_that_misses_the_photo_is_told_its_size(client, uploads, route):
    for text in "400,0,500,90", "-90,-90,0,0", "319,0,400,90":
        response = client.post(route, params={"box": text}, content=uploads[0])
        assert (response.status_code, response.json()["code"]) == (400, "invalid_box"), text
        assert "320 x 240" in response.json()["detail"]
        assert "in pixels" in response.json()["detail"]


def test_in_a_batch_only_the_photo_that_the_box_misses_fails(client, uploads, scene):
    response = client.post(f"/classify/batch?box={TEXT}", files=files(uploads[0], encoded(scene)))
    missed, found = response.json()["results"]
    assert (missed["code"], found["size"]) == ("invalid_box", [640, 480])


def test_openapi_describes_a_box_as_one_string(client):
    boxes = {
        path: parameter
        for path, methods in client.get("/openapi.json").json()["paths"].items()
        for parameter in methods.get("post", {}).get("parameters", [])
        if parameter["name"] == "box"
    }
    assert boxes.keys() == {"/classify", "/classify/batch", "/embed"}
    for box in boxes.values():
        assert (box["in"], box["required"], box["schema"]["type"]) == ("query", False, "string")
        assert "x1,y1,x2,y2" in box["description"]
