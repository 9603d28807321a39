import csv
import os
import shutil
import socket

import pytest
from playwright.sync_api import expect

KEY = "page-key"
LABELS = ["=1+1", "<img src=x onerror=alert(1)>", '雀, "small"']
PHONE = {"width": 340, "height": 600}


def program(*names):
    folders = f"{os.environ['PATH']}{os.pathsep}/usr/sbin"
    for name in names:
        if path := shutil.which(name, path=folders):
            return path
    return pytest.skip(f"{names[0]} is not on the PATH")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def button(within, name):
    return within.get_by_role("button", name=name)


def cards(page):
    return page.locator("#results article")


def enter_key(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def visit(page, url, key=None):
    page.goto(url)
    if key:
        enter_key(page, key)
    expect(page.locator("#about")).to_contain_text("3 classes")
    return page


def pick(page, *paths, until=None):
    """`until` is the status to wait for."""
    page.locator("#files").set_input_files(paths)
    if until:
        expect_status(page, until)


def expect_status(page, text):
    expect(page.get_by_role("status")).to_contain_text(text)


def expect_picture(card):
    card.scroll_into_view_if_needed()
    expect(card.locator("img")).not_to_have_js_property("naturalWidth", 0)


def shown_box(card, overlay, size):
    """Where the overlay lies, in pixels of a photo of that size."""
    image, shown = card.locator("img").bounding_box(), overlay.bounding_box()
    x, y = shown["x"] - image["x"], shown["y"] - image["y"]
    edges = x, y, x + shown["width"], y + shown["height"]
    return [edge * size[0] / image["width"] for edge in edges]


def downloaded(page, kind):
    with page.expect_download() as download:
        button(page, f"Download {kind}").click()
    return download.value.path()


def rows(page):
    return rows_in(downloaded(page, "CSV"))


def rows_in(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def words_broken(page, selector):
    """The words within these elements that lie on more than one line."""
    return page.eval_on_selector_all(
        selector,
        """(elements) => elements.flatMap((element) => [...element.childNodes].flatMap((node) =>
            [...(node.data ?? "").matchAll(/[a-z]+/gi)].filter((word) => {
                const range = new Range();
                range.setStart(node, word.index);
                range.setEnd(node, word.index + word[0].length);
                return new Set([...range.getClientRects()].map((box) => box.top)).size > 1;
            }).map(String)))""",
    )
