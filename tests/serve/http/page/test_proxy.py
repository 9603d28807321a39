"""The web page behind nginx, below a path prefix."""

import json
import subprocess
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.serve.http.page.helpers import (
    KEY,
    button,
    cards,
    expect_picture,
    expect_status,
    pick,
    rows,
    visit,
)
from tests.serve.http.page.proxy import location, nginx
from tests.support import encoded

pytestmark = pytest.mark.slow


@pytest.fixture
def large(tmp_path):
    """Of 3 MB, which nginx refuses by default."""
    (path := tmp_path / "large.bmp").write_bytes(encoded(np.zeros((999, 999, 3), np.uint8), "BMP"))
    return path


@pytest.fixture
def birds_location(server):
    return location(urlsplit(server.url).port)


def test_everything_stays_below_the_prefix(tab, birds_location, photos, large, tmp_path):
    asked = []
    with nginx(birds_location) as url:
        tab.on("request", lambda request: asked.append(request.url))
        visit(tab, f"{url}/birds", KEY).get_by_label("Model").select_option("pci")
        pick(tab, photos[0], large, until="2 of 2")
        for card in cards(tab).all():
            expect_picture(card)
            card.get_by_role("checkbox").check()
        button(tab, "Compare 2").click()
        expect(tab.locator("#pair li")).to_have_count(6)

        button(cards(tab).first, "Copy curl").click()
        line = f"FGVC_API_KEY={KEY}; {cards(tab).first.locator('code').inner_text()} --noproxy '*'"
        answer = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True).stdout
        assert json.loads(answer)["predictions"][0]["label"] == rows(tab)[0]["label"]
    assert all(address.startswith((f"{url}/birds", "blob:")) for address in asked)


def test_the_link_to_the_api_works_below_the_prefix(tab, birds_location):
    with nginx(birds_location) as url:
        with visit(tab, f"{url}/birds/", KEY).expect_popup() as opened:
            tab.get_by_role("link", name="API").click()
        expect(opened.value.get_by_text("/classify/batch").first).to_be_visible()


def test_a_keyless_server_that_stops_and_comes_back(tab, start, port, odd_bundle, photos):
    with nginx(location(port)) as url:
        with start(odd_bundle):
            visit(tab, f"{url}/birds/")
        pick(tab, photos[0])
        expect(tab.get_by_text("its proxy answered 502")).to_be_visible()
        with start(odd_bundle):
            expect_status(tab, "1 of 1")
            expect_picture(cards(tab))


def test_the_proxys_own_upload_limit_is_named(tab, birds_location, photos, large):
    with nginx(birds_location.replace("client_max_body_size", "#")) as url:
        pick(visit(tab, f"{url}/birds/", KEY), large, photos[0], until="1 of 2")
        expect(cards(tab).first).to_contain_text("proxy takes no photo this large")


def test_a_refusal_that_comes_before_the_upload_ends_reaches_the_page(
    tab, start, port, odd_bundle, tmp_path
):
    for name in "abc":
        (tmp_path / f"{name}.jpg").write_bytes(bytes(20_000_000))
    with start(odd_bundle, "--max-upload", "1MiB") as server, nginx(location(port)) as url:
        for address in server.url, f"{url}/birds/":
            pick(visit(tab, address), *tmp_path.glob("*.jpg"), until="3 failed")
            assert all("--max-upload" in row["error"] for row in rows(tab))


def test_a_key_is_not_sent_below_another_prefix(tab, server, birds_location):
    with nginx(birds_location, location(urlsplit(server.url).port, "moths")) as url:
        visit(tab, f"{url}/birds/", KEY).goto(f"{url}/moths/")
        expect(tab.get_by_label("API key")).to_be_visible()


def test_the_proxys_password_and_the_servers_key_work_together(
    browser, birds_location, photos, tmp_path
):
    (users := tmp_path / "users").write_text("ann:{PLAIN}secret\n")
    with (
        nginx(f"auth_basic birds; auth_basic_user_file {users};", birds_location) as url,
        browser.new_context(http_credentials={"username": "ann", "password": "secret"}) as context,
    ):
        pick(visit(context.new_page(), f"{url}/birds/", KEY), photos[0], until="1 of 1")
