"""The web page, on a server that stays up."""

import json
import shutil
import subprocess
from base64 import b64encode
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import fgvc
from tests.serve.helpers import connect
from tests.serve.http.page.helpers import (
    KEY,
    button,
    cards,
    downloaded,
    enter_key,
    expect_picture,
    expect_status,
    pick,
    rows,
    shown_box,
    visit,
)
from tests.support import encoded


@pytest.fixture
def page(tab, server):
    return visit(tab, server.url, KEY)


def test_answers_overlays_downloads_and_the_curl_line(page, odd_bundle, photos, tmp_path):
    photo = photos[0].rename(tmp_path / '-it\'s <b>; $(a), "b".jpg')
    (broken := tmp_path / "notes.jpg").write_text("text")
    expected = fgvc.load(odd_bundle, runtime="cpu").classify(photo, explain=True)
    with page.expect_file_chooser() as chooser:
        button(page, "Choose photos").press("Enter")
    chooser.value.set_files([photo, broken])
    expect_status(page, "1 of 2 classified")
    card, failed = cards(page).all()
    expect(card.locator("li bdi")).to_have_text([p.label for p in expected.predictions])
    expect(card.locator(".name")).to_have_text(photo.name)
    expect(failed).to_contain_text("not an image")

    expect_picture(card)
    overlays = [card.locator("canvas"), *card.locator(".region").all()]
    for overlay, part in zip(overlays, [expected.heatmap, *expected.regions], strict=True):
        assert shown_box(card, overlay, expected.size) == pytest.approx(part.box, abs=1.5)
    page.get_by_label("Heat map").press("Space")
    expect(card.locator("canvas")).to_be_hidden()

    first, second = rows(page)
    assert (first["path"], first["label"].lstrip("'")) == (f"'{photo.name}", expected.label)
    assert (first["model"], first["version"]) == ("odd", expected.version)
    assert first["variant"] == expected.variant
    assert "not an image" in second["error"]
    assert json.loads(downloaded(page, "JSON").read_text())["results"][0]["size"] == [320, 240]

    button(card, "Copy curl").press("Enter")
    expect(button(card, "Copied")).to_be_visible()
    page.context.grant_permissions(["clipboard-read"])
    line = f"FGVC_API_KEY={KEY}; {page.evaluate('navigator.clipboard.readText()')} --noproxy '*'"
    answer = json.loads(subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True).stdout)
    assert answer["predictions"][0]["label"] == expected.label


def test_a_wrong_key_is_reported_on_a_screen_that_the_keyboard_halves(tab, server):
    tab.set_viewport_size({"width": 340, "height": 300})
    tab.goto(server.url)
    enter_key(tab, "wrong")
    expect(tab.get_by_text("not accepted")).to_be_in_viewport(ratio=1)
    enter_key(tab, KEY)
    expect(tab.locator("#key-form")).to_be_hidden()


@pytest.mark.parametrize(
    ("format", "tag", "orientation", "quarter_turns"),
    [
        ("JPEG", "xmp", 6, -1),
        ("JPEG", "xmp", 3, 2),
        ("JPEG", "exif", 8, 1),
        ("TIFF", "exif", 6, -1),
    ],
)
def test_a_turned_photo_is_shown_as_the_model_saw_it(
    page, tmp_path, format, tag, orientation, quarter_turns
):
    pixels, exif = np.zeros((40, 80, 3), np.uint8), Image.Exif()
    pixels[:20, :40], exif[0x0112] = 255, orientation
    tags = {"exif": exif, "xmp": b'<rdf:Description tiff:Orientation="%d"/>' % orientation}
    (photo := tmp_path / "turned").write_bytes(encoded(pixels, format, **{tag: tags[tag]}))
    pick(page, photo, until="1 of 1")
    page.get_by_label("Heat map").uncheck()
    page.get_by_label("Regions").uncheck()
    expect_picture(cards(page))
    upright = np.rot90(pixels, quarter_turns)
    shown = Image.open(BytesIO(page.locator("#results img").screenshot())).convert("RGB")
    assert np.abs(np.array(shown.resize(upright.shape[1::-1]), int) - upright).mean() < 15


@pytest.mark.parametrize("event", ["drop", "paste"])
def test_a_photo_that_is_dropped_or_pasted_twice_has_one_card(page, photos, event):
    for photo, status in (photos[0], "1 of 1"), (photos[0], "1 of 1"), (photos[1], "2 of 2"):
        page.evaluate(
            """([type, content]) => {
                const data = new DataTransfer(), event = new Event(type);
                const bytes = Uint8Array.from(atob(content), (c) => c.charCodeAt());
                data.items.add(new File([bytes], "image.jpg"));
                event[type === "drop" ? "dataTransfer" : "clipboardData"] = data;
                document.dispatchEvent(event);
            }""",
            [event, b64encode(photo.read_bytes()).decode()],
        )
        expect_status(page, status)
    assert len(rows(page)) == 2


def test_photos_that_differ_only_in_their_pixels_each_have_a_card(page, tmp_path):
    for shade in 1, 2:
        (photo := tmp_path / str(shade) / "scan.bmp").parent.mkdir()
        photo.write_bytes(encoded(np.full((40, 40, 3), shade, np.uint8), "BMP"))
        shutil.copystat(tmp_path / "1/scan.bmp", photo)
        pick(page, photo, until=f"{shade} of {shade}")


def test_a_file_that_has_moved_is_not_blamed_on_the_server(page, photos, tmp_path):
    pick(page, photos[0], until="1 of 1")
    (tmp_path / "elsewhere").mkdir()
    moved = shutil.move(photos[0], tmp_path / "elsewhere")
    page.get_by_label("Model").select_option("pci")
    expect(cards(page)).to_contain_text("cannot be read")
    pick(page, moved, until="1 of 1")


def test_a_repaired_file_takes_its_failed_cards_place(page, photos):
    whole = photos[0].read_bytes()
    photos[0].write_bytes(whole[:2000])
    pick(page, photos[0], until="1 failed")
    photos[0].write_bytes(whole)
    pick(page, photos[0], until="1 of 1")


def test_another_model_answers_again_and_compares_two_photos(page, bundle_of, photos):
    pick(page, *photos[:2], until="2 of 2")
    expect(button(page, "Compare 2")).to_be_hidden()
    page.get_by_label("Model").select_option("pci")
    for photo in photos[:2]:
        expect(box := page.get_by_label(f"Compare {photo.name}")).to_be_visible()
        box.press("Space")
    button(page, "Compare 2").press("Enter")
    answers = fgvc.load(bundle_of("pci").folder, runtime="cpu").classify_pair(*photos[:2])
    shown = [f"{100 * answer.probability:.1f} %" for answer in answers]
    expect(page.locator("#pair li:first-child span")).to_have_text(shown)
    expect_picture(page.locator("#pair article").last)
    page.locator("#clear").press("Enter")
    expect(page.locator("article:visible")).to_have_count(0)


def test_clear_can_be_undone_even_after_other_work(page, photos):
    pick(page, *photos[:2], until="2 of 2")
    expect_picture(cards(page).first)
    before = rows(page)
    page.locator("#clear").click()
    button(page, "Undo").click()
    expect_status(page, "2 of 2")
    assert rows(page) == before
    expect_picture(cards(page).first)

    page.locator("#clear").click()
    page.get_by_label("Model").select_option("pci")
    pick(page, *photos[1:], until="2 of 2")
    button(page, "Undo").click()
    expect_status(page, "3 of 3")
    assert [(row["path"], row["model"]) for row in rows(page)] == [
        (name, "pci") for name in ("b.jpg", "c.jpg", "a.jpg")
    ]


def test_a_browser_asks_again_for_the_pages_files(server):
    with connect(server) as client:
        for path in "/", "/page/main.js":
            assert client.get(path).headers["Cache-Control"] == "no-cache"
