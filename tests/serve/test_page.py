"""The web page, in Chromium."""

import csv
import json
import shutil
import subprocess
from base64 import b64encode

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import fgvc
from fgvc_bench.serving import running_server
from tests.support import encoded, photos_in, relabelled

KEY = "page-key"
LABELS = ["=1+1", "<img src=x onerror=alert(1)>", '雀, "small"']


@pytest.fixture(scope="module")
def odd_bundle(bundle_of, tmp_path_factory):
    return relabelled(bundle_of("racnn"), tmp_path_factory.mktemp("page") / "odd", LABELS)


@pytest.fixture(scope="module")
def server(odd_bundle, bundle_of):
    bundles, key = (odd_bundle, bundle_of("pci").folder), {"FGVC_API_KEY": KEY}
    with running_server(*bundles, "--runtime", "cpu", environment=key) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[offline])


@pytest.fixture
def page(browser, server):
    """On a narrow screen, signed in by keyboard. It may raise no error and call no other host."""
    size, permissions = {"width": 340, "height": 700}, ["clipboard-read", "clipboard-write"]
    context, faults = browser.new_context(viewport=size, permissions=permissions), []
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("request", lambda request: server.url in request.url or faults.append(request))
    expect.set_options(timeout=30_000)
    page.goto(server.url)
    for key, message in ("wrong", "Enter the key"), (KEY, "not accepted"):
        expect(page.get_by_role("status")).to_contain_text(message)
        page.keyboard.type(key)
        page.keyboard.press("Enter")
    expect(page.locator("#about")).to_contain_text("3 classes")
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
    assert not faults
    context.close()


def pick(page, *paths):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose photos").press("Enter")
    chooser.value.set_files(paths)
    expect(page.get_by_role("button", name="Download CSV")).to_be_enabled()


def test_answers_overlays_downloads_and_the_curl_line(page, odd_bundle, birds, tmp_path):
    photo = shutil.copy(photos_in(birds)[0], tmp_path / '-it\'s <b>; $(a), "b".jpg')
    (broken := tmp_path / "notes.jpg").write_text("text")
    expected = fgvc.load(odd_bundle, runtime="cpu").classify(photo, explain=True)
    pick(page, photo, broken)
    card, failed = page.locator("#results article").all()
    expect(card.locator("li bdi")).to_have_text([p.label for p in expected.predictions])
    expect(card.locator(".name")).to_have_text(photo.name)
    expect(failed).to_contain_text("not an image")

    image = card.locator("img").bounding_box()
    scale = expected.size[0] / image["width"]
    overlays = [card.locator("canvas"), *card.locator(".region").all()]
    for overlay, part in zip(overlays, [expected.heatmap, *expected.regions], strict=True):
        shown = overlay.bounding_box()
        x, y = shown["x"] - image["x"], shown["y"] - image["y"]
        box = np.array([x, y, x + shown["width"], y + shown["height"]]) * scale
        assert box == pytest.approx(part.box, abs=1.5)
    page.get_by_label("Heat map").press("Space")
    expect(card.locator("canvas")).to_be_hidden()

    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").press("Enter")
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["path"], first["label"].lstrip("'")) == (f"'{photo.name}", expected.label)
    assert "not an image" in second["error"]
    with page.expect_download() as download:
        page.get_by_role("button", name="Download JSON").press("Enter")
    assert json.loads(download.value.path().read_text())["results"][0]["size"] == [320, 240]

    card.get_by_role("button", name="Copy curl").press("Enter")
    expect(card.get_by_role("button")).to_have_text("Copied")
    line = f"FGVC_API_KEY={KEY}; {page.evaluate('navigator.clipboard.readText()')} --noproxy '*'"
    answer = json.loads(subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True).stdout)
    assert answer["predictions"][0]["label"] == expected.label


@pytest.mark.parametrize("event", ["drop", "paste"])
def test_a_turned_tiff_that_is_dropped_or_pasted_is_shown_upright(page, event):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encoded(np.zeros((40, 80, 3), np.uint8), "TIFF", exif=exif)
    page.evaluate(
        """([type, content]) => {
            const data = new DataTransfer();
            data.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt())], "a"));
            document.dispatchEvent(type === "drop"
                ? new DragEvent(type, { dataTransfer: data })
                : new ClipboardEvent(type, { clipboardData: data }));
        }""",
        [event, b64encode(content).decode()],
    )
    expect(page.locator("#results h3")).to_have_text("Unknown")
    page.locator("#results img").scroll_into_view_if_needed()
    expect(page.locator("#results img")).to_have_js_property("naturalHeight", 80)


def test_a_file_that_is_gone_is_not_blamed_on_the_server(page, birds, tmp_path):
    pick(page, photo := shutil.copy(photos_in(birds)[0], tmp_path / "photo.jpg"))
    photo.unlink()
    page.get_by_label("Model").select_option("pci")
    expect(page.locator("#results article")).to_contain_text("cannot be read")


def test_another_model_answers_again_and_compares_two_photos(page, bundle_of, birds):
    photos = photos_in(birds)[:2]
    pick(page, *photos)
    expect(page.get_by_role("button", name="Compare 2")).to_be_hidden()
    page.get_by_label("Model").select_option("pci")
    for photo in photos:
        expect(box := page.get_by_label(f"Compare {photo.name}")).to_be_visible()
        box.press("Space")
    page.get_by_role("button", name="Compare 2").press("Enter")
    answers = fgvc.load(bundle_of("pci").folder, runtime="cpu").classify_pair(*photos)
    shown = [f"{100 * answer.probability:.1f} %" for answer in answers]
    expect(page.locator("#pair li:first-child span")).to_have_text(shown)
    page.get_by_role("button", name="Clear").press("Enter")
    expect(page.locator("article:visible")).to_have_count(0)
