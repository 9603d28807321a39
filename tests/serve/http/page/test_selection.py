"""The web page's zoom, and selecting a part of a photo."""

import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.serve.helpers import library
from tests.serve.http.page.helpers import (
    KEY,
    button,
    cards,
    downloaded,
    expect_picture,
    expect_status,
    pick,
    rows,
    shown_box,
    visit,
)
from tests.support import encoded, photos_in

SIZE = 1600, 1200  # larger than its preview


@pytest.fixture
def photo(birds, tmp_path):
    """It is stored on its side."""
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = np.rot90(np.asarray(Image.open(photos_in(birds)[0]).resize(SIZE)))
    (path := tmp_path / "turned.jpg").write_bytes(encoded(pixels, "JPEG", exif=exif))
    return path


@pytest.fixture
def page(tab, server, photo):
    visit(tab, server.url, KEY).get_by_label("Model").select_option("zoom")
    pick(tab, photo, until="1 of 1")
    expect_picture(cards(tab))
    tab.locator("figure").scroll_into_view_if_needed()
    return tab


def on_screen(page, x, y):
    image = page.locator("img").bounding_box()
    return image["x"] + x / SIZE[0] * image["width"], image["y"] + y / SIZE[1] * image["height"]


def drag(page, x1, y1, x2, y2):
    page.mouse.move(*on_screen(page, x1, y1))
    page.mouse.down()
    page.mouse.move(*on_screen(page, x2, y2), steps=3)
    page.mouse.up()


def swipe(page, x1, y1, x2, y2):
    """Through Chromium's own gesture detection, which decides whether a finger scrolls."""
    session = page.context.new_cdp_session(page)
    points = np.linspace(on_screen(page, x1, y1), on_screen(page, x2, y2), 8)
    for number, (x, y) in enumerate(points):
        kind = "touchMove" if number else "touchStart"
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def result(page):
    expect_status(page, "1 of 1")
    return json.loads(downloaded(page, "JSON").read_text())["results"][0]


def near(box):
    """To within about one of the screen's pixels."""
    return pytest.approx(box, abs=7)


def assert_answers(page, bundle, photo, box):
    expected, found = library(bundle).classify(photo, explain=True, box=box), result(page)
    assert found["box"] == box
    assert found["predictions"][0]["probability"] == pytest.approx(expected.probability, abs=1e-6)
    overlays = [page.locator("canvas"), *page.locator(".region").all()]
    for overlay, part in zip(overlays, [expected.heatmap, *expected.regions], strict=True):
        assert shown_box(cards(page), overlay, SIZE) == near(part.box)


def test_a_drag_names_the_box_and_a_button_undoes_it(page, zoom_bundle, photo):
    drag(page, 1300, 900, 500, 300)
    box = result(page)["box"]
    assert box == near([500, 300, 1300, 900])
    assert_answers(page, zoom_bundle, photo, box)
    assert shown_box(cards(page), page.locator(".selection"), SIZE) == near(box)
    assert json.loads(rows(page)[0]["box"]) == box
    expect(page.locator("code")).to_contain_text(f"&box={','.join(map(str, box))}'")

    button(page, "whole photo").click()
    assert_answers(page, zoom_bundle, photo, None)
    expect(page.locator(".selection")).to_be_hidden()
    expect(button(page, "whole photo")).to_be_hidden()
    assert rows(page)[0]["box"] == ""


def test_the_zoom_looks_unlike_the_methods_regions_and_holds_the_heat_map(page):
    drag(page, 100, 500, 1500, 800)
    left, _, right, _ = result(page)["regions"][0]["box"]
    assert right - left < 1000
    zoom, own, _ = page.locator(".region").all()
    expect(zoom).to_have_text("zoom")
    expect(zoom).to_have_css("border-top-style", "dashed")
    expect(own).to_have_css("border-top-style", "solid")
    assert page.locator("canvas").bounding_box() == pytest.approx(zoom.bounding_box(), abs=1)
    page.get_by_label("Regions").uncheck()
    expect(zoom).to_be_hidden()
    expect(page.locator(".selection")).to_be_visible()


def test_a_click_does_nothing_and_a_drag_stops_at_the_photos_edge(page):
    sent = []
    page.on("request", lambda request: "classify" in request.url and sent.append(request))
    for _ in range(2):
        for slip in (0, 0), (20, 20), (400, 10):
            drag(page, 300, 300, *np.add(300, slip))
        drag(page, 800, 600, 1660, 1300)
        assert result(page)["box"] == [near(800), near(600), *SIZE]
        page.locator("figure").scroll_into_view_if_needed()
    assert len(sent) == 2


def test_a_late_answer_to_an_earlier_drag_is_dropped(page, zoom_bundle, photo):
    """The browser holds the first request back, as a stand-in for a slow line."""
    held = []
    page.route("**/classify?*", lambda route: route.continue_() if held else held.append(route))
    drag(page, 100, 100, 700, 600)
    while not held:
        page.wait_for_timeout(10)
    drag(page, 800, 500, 1500, 1100)
    box = result(page)["box"]
    held[0].continue_()
    assert box == near([800, 500, 1500, 1100])
    assert_answers(page, zoom_bundle, photo, box)


def test_a_finger_scrolls_up_and_down_unless_a_part_is_to_be_selected(page):
    before = page.evaluate("scrollY")
    swipe(page, 800, 200, 900, 900)
    assert page.evaluate("scrollY") < before
    expect(page.locator(".selection")).to_be_hidden()
    assert result(page)["box"] is None

    page.locator("figure").scroll_into_view_if_needed()
    swipe(page, 200, 400, 1400, 800)
    assert result(page)["box"] == near([200, 400, 1400, 800])

    page.get_by_text("Select a part").click()
    page.locator("figure").scroll_into_view_if_needed()
    swipe(page, 800, 200, 1000, 1000)
    assert result(page)["box"] == near([800, 200, 1000, 1000])
    expect(page.get_by_label("Left")).to_be_hidden()


def test_the_keyboard_names_a_box_and_leaves_a_refused_one(page, zoom_bundle, photo):
    def enter(*edges):
        page.get_by_text("Select a part").focus()
        for edge in edges:
            page.keyboard.press("Tab")
            page.keyboard.type(str(edge))
        page.keyboard.press("Enter")

    page.get_by_text("Select a part").press("Enter")
    expect(page.get_by_label("Bottom")).to_have_value("1200")
    enter(200, 100, 900, 1000)
    assert_answers(page, zoom_bundle, photo, [200, 100, 900, 1000])
    enter(5, 5, 6, 6)
    expect(cards(page)).to_contain_text("at least 2 more")
    button(page, "whole photo").press("Enter")
    expect(page.get_by_text("Select a part")).to_be_focused()
    assert_answers(page, zoom_bundle, photo, None)


def test_a_box_outlasts_its_model_and_is_not_compared(page, bundle_of, photo):
    drag(page, 500, 300, 1300, 900)
    box = result(page)["box"]
    page.get_by_label("Model").select_option("pci")
    assert_answers(page, bundle_of("pci"), photo, box)
    expect(page.get_by_label("Compare turned.jpg")).to_be_hidden()
    button(page, "whole photo").click()
    expect(page.get_by_label("Compare turned.jpg")).to_be_visible()
