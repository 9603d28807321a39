"""The web page in an ordinary Firefox, which Playwright cannot drive."""

from io import BytesIO

import numpy as np
import pytest
from marionette_driver import Wait
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette
from PIL import Image

import fgvc
from tests.serve.helpers import wait_until
from tests.serve.http.page.helpers import KEY, free_port, program, rows_in
from tests.serve.http.page.proxy import location, nginx
from tests.support import encoded

pytestmark = pytest.mark.slow

# The driver turns off updates, studies, remote settings, push and the connectivity checks as well.
OFFLINE = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "toolkit.telemetry.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
}


@pytest.fixture
def firefox(tmp_path, monkeypatch):
    path = program("firefox-esr", "firefox")
    monkeypatch.setenv("HOME", str(tmp_path))
    downloads = {"browser.download.folderList": 2, "browser.download.dir": str(tmp_path)}
    downloads["browser.download.alwaysOpenPanel"] = False
    driver = Marionette(
        bin=path,
        app="fxdesktop",
        port=free_port(),
        headless=True,
        prefs=OFFLINE | downloads,
        workspace=str(tmp_path),
        gecko_log="-",
    )
    try:
        driver.start_session({"strictFileInteractability": False})
        driver.timeout.implicit = 30
        yield driver
    finally:
        driver.cleanup()


def find(firefox, selector, text=""):
    """The element, once it is shown with that text."""

    def shown(_):
        element = firefox.find_element("css selector", selector)
        return element.is_displayed() and text in element.text and element

    return Wait(firefox, timeout=30).until(shown, message=f"{selector} lacks '{text}'")


def pick(firefox, *paths):
    firefox.find_element("id", "files").send_keys("\n".join(map(str, paths)))


def rows(firefox, folder):
    find(firefox, "#csv").click()
    saved = folder / "results.csv"
    wait_until(lambda: saved.exists() and saved.stat().st_size)
    return rows_in(saved)


def pixels_of(firefox, element):
    content = firefox.screenshot(element, format="binary")
    return Image.open(BytesIO(content)).convert("RGB")


def test_answers_overlays_and_a_pair(firefox, server, odd_bundle, photos, tmp_path):
    pixels = np.zeros((200, 300, 3), np.uint8)
    pixels[:100, :150] = 255
    xmp = b'<rdf:Description tiff:Orientation="6"/>'
    (turned := tmp_path / "turned.jpg").write_bytes(encoded(pixels, "JPEG", xmp=xmp))
    (broken := tmp_path / "notes.jpg").write_text("text")
    expected = fgvc.load(odd_bundle, runtime="cpu").classify(turned)
    firefox.navigate(server.url)
    find(firefox, "#key").send_keys("wrong", Keys.ENTER)
    find(firefox, "#key-fault", "not accepted")
    find(firefox, "#key").send_keys(KEY, Keys.ENTER)
    pick(firefox, turned, photos[0], broken)
    find(firefox, "#status", "2 of 3")
    find(firefox, ".failed", "not an image")
    find(firefox, "#results li", expected.label)
    first = rows(firefox, tmp_path)[0]
    assert float(first["probability"]) == pytest.approx(expected.probability, abs=1e-4)

    image = find(firefox, "#results article:first-child img")
    wait_until(lambda: image.get_property("naturalWidth"))
    find(firefox, ".region", expected.regions[0].name)
    find(firefox, "#show-regions").click()
    heated = pixels_of(firefox, image)
    find(firefox, "#show-heat").click()
    plain = pixels_of(firefox, image)
    assert heated != plain
    assert np.abs(np.array(plain.resize((200, 300)), int) - np.rot90(pixels, -1)).mean() < 15

    width, height = image.rect["width"], image.rect["height"]
    mouse = firefox.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
    mouse.pointer_move(0, 0, origin=image).pointer_down()
    mouse.pointer_move(int(width / 4), int(height / 4), origin=image).pointer_up().perform()
    find(firefox, ".selection")
    edges = firefox.find_elements("css selector", "article:first-child form input")
    box = [int(edge.get_property("value")) for edge in edges]
    assert box == pytest.approx([100, 150, 150, 225], abs=2)
    part = fgvc.load(odd_bundle, runtime="cpu").classify(turned, box=box)
    find(firefox, "#status", "2 of 3")
    find(firefox, "#results li", f"{100 * part.probability:.1f} %")
    find(firefox, ".whole").click()
    find(firefox, "#status", "2 of 3")

    find(firefox, ".curl").click()
    find(firefox, ".curl", "Copied")
    find(firefox, "option[value=pci]").click()
    for name in "turned.jpg", "a.jpg":
        find(firefox, f"[aria-label='Compare {name}']").click()
    find(firefox, "#compare").click()
    find(firefox, "#pair article:last-child li", "%")


def test_a_file_that_is_repaired_or_changed_is_read_again(firefox, start, odd_bundle, tmp_path):
    black, white = (encoded(np.full((99, 99, 3), shade, np.uint8), "BMP") for shade in (0, 255))
    photo = tmp_path / "scan.bmp"
    with start(odd_bundle) as server:
        firefox.navigate(server.url)
        for content, status in (black[:2000], "1 failed"), (black, "1 of 1"):
            photo.write_bytes(content)
            pick(firefox, photo)
            find(firefox, "#status", status)
        photo.write_bytes(white)
        pick(firefox, photo)
        expected = fgvc.load(odd_bundle, runtime="cpu").classify(photo)
        assert find(firefox, "#results li", f"{100 * expected.probability:.1f} %")


def test_a_restart_with_another_model_behind_nginx(
    firefox, start, port, odd_bundle, bundle_of, photos, tmp_path
):
    with nginx(location(port)) as url:
        with start(odd_bundle):
            firefox.navigate(f"{url}/birds/")
            pick(firefox, photos[0])
            find(firefox, "#status", "1 of 1")
        pick(firefox, photos[1])
        find(firefox, "#outage", "cannot be reached")
        pick(firefox, photos[1])
        with start(bundle_of("pci").folder):
            find(firefox, "#change", "now has “pci”")
            find(firefox, "#status", "2 of 2")
            find(firefox, "#clear").click()
            find(firefox, "#undo").click()
            found = [(row["path"], row["model"], row["error"]) for row in rows(firefox, tmp_path)]
            assert found == [("b.jpg", "pci", ""), ("a.jpg", "pci", "")]
