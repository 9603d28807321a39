"""The web page, while its server stops, hangs and comes back as another."""

import shutil
import signal

import pytest
from playwright.sync_api import expect

import fgvc
from tests.serve.helpers import connect
from tests.serve.http.page.helpers import (
    KEY,
    button,
    cards,
    enter_key,
    expect_picture,
    expect_status,
    pick,
    rows,
    visit,
    words_broken,
)
from tests.support import relabelled

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("pick_again", [False, True])
def test_a_photo_added_while_the_server_is_down_ends_as_one_card_and_one_row(
    tab, start, odd_bundle, photos, pick_again
):
    with start(odd_bundle) as server:
        pick(visit(tab, server.url), photos[0], until="1 of 1")
    pick(tab, photos[1], until="1 of 2")
    expect(tab.get_by_text("cannot be reached")).to_be_in_viewport()
    assert [row["error"] for row in rows(tab)] == ["Not classified yet.", ""]
    with start(odd_bundle):
        if pick_again:
            pick(tab, *photos[1::-1])
        expect_status(tab, "2 of 2")
        expect(tab.get_by_text("cannot be reached")).to_be_hidden()
        assert [(row["path"], row["error"]) for row in rows(tab)] == [("b.jpg", ""), ("a.jpg", "")]


def test_a_page_that_never_reached_the_server_says_so_and_recovers(tab, server, photos):
    """The browser's failing request stands in for a server that stops as the page loads."""
    tab.route("**/models", lambda route: route.abort())
    tab.goto(server.url)
    pick(tab, photos[0])
    expect(tab.get_by_text("cannot be reached")).to_be_visible()
    expect(cards(tab)).to_contain_text("Waiting")
    tab.unroute("**/models")
    enter_key(tab, KEY)
    expect_status(tab, "1 of 1")


def test_a_server_that_hangs_blocks_no_download(tab, server, photos):
    """The page's clock is a stand-in, so that its minute of patience passes at once."""
    tab.clock.install()
    pick(visit(tab, server.url, KEY), photos[0], until="1 of 1")
    server.process.send_signal(signal.SIGSTOP)
    try:
        tab.get_by_label("Model").select_option("pci")
        expect(cards(tab)).to_contain_text("Classifying")
        assert [row["error"] for row in rows(tab)] == ["Not classified yet."]
        for _ in range(20):
            tab.clock.fast_forward(61_000)
            if tab.get_by_text("does not answer").count():
                break
        expect(tab.get_by_text("does not answer")).to_be_visible()
        expect(cards(tab)).to_contain_text("Waiting")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect_status(tab, "1 of 1")


def test_a_photo_that_keeps_breaking_the_connection_is_left_to_the_user(tab, server, photos):
    """The browser's failing requests stand in for it."""
    tried = []
    visit(tab, server.url, KEY).route("**/classify?*", lambda r: tried.append(r.abort()))
    pick(tab, *photos, until="3 failed")
    assert len(tried) == 9
    tab.unroute("**/classify?*")
    button(cards(tab).first, "Try again").click()
    expect_status(tab, "1 of 3")
    button(tab, "Try the failed again").click()
    expect_status(tab, "3 of 3")


def test_a_failed_preview_keeps_the_answer(tab, server, photos):
    """The browser's failing request stands in for the failure."""
    visit(tab, server.url, KEY).route("**/preview", lambda route: route.abort())
    pick(tab, photos[0])
    expect(cards(tab)).to_contain_text("No preview")
    expect(cards(tab).locator("li")).to_have_count(3)
    assert [row["error"] for row in rows(tab)] == [""]
    tab.unroute("**/preview")
    button(tab, "Try again").click()
    expect_picture(cards(tab))


@pytest.mark.parametrize("name", ["odd", "other"])
def test_after_a_restart_with_another_bundle_all_answers_are_its_own(
    tab, start, odd_bundle, bundle_of, photos, name
):
    with start(odd_bundle) as server:
        pick(visit(tab, server.url), photos[0], until="1 of 1")
    other = bundle_of("pci")
    with start(f"{name}={other.folder}"):
        pick(tab, photos[1], until="2 of 2")
        expect(tab.get_by_text(f"now has “{name}”")).to_be_in_viewport()
        expect(tab.get_by_label("Model")).to_have_value(name)
        expect(tab.locator("#about")).to_contain_text("pci on")
        assert {(r["model"], r["version"]) for r in rows(tab)} == {(name, other.manifest.version)}


def test_a_reload_that_the_page_learns_of_from_an_answer(
    tab, start, odd_bundle, bundle_of, photos, tmp_path
):
    labels = [f"{name}_Northern_Roughwinged_Swallow_juvenile" for name in ("A", "Be", "Sea")]
    folder = shutil.copytree(bundle_of("pci").folder, tmp_path / "birds")
    with start(odd_bundle, folder) as server, connect(server) as client:
        pick(visit(tab, server.url), *photos, until="3 of 3")
        shutil.rmtree(folder)
        relabelled(bundle_of("racnn"), folder, labels)
        client.post("/reload?model=birds").raise_for_status()
        tab.get_by_label("Model").select_option("birds")
        expect(tab.locator("#about")).to_contain_text("racnn on")
        expect_status(tab, "3 of 3")
        version = fgvc.load(folder, runtime="cpu").manifest.version
        assert {(row["model"], row["version"]) for row in rows(tab)} == {("birds", version)}
        assert not words_broken(tab, "h3 bdi, li bdi")


def test_a_new_key_keeps_the_model_and_its_answers(tab, start, odd_bundle, bundle_of, photos):
    bundles = odd_bundle, bundle_of("pci").folder
    with start(*bundles, key="old") as server:
        visit(tab, server.url, "old").get_by_label("Model").select_option("pci")
        pick(tab, *photos[:2], until="2 of 2")
    with start(*bundles, key="new"):
        cards(tab).last.scroll_into_view_if_needed()
        pick(tab, photos[2])
        expect(tab.get_by_text("not accepted")).to_be_in_viewport(ratio=1)
        enter_key(tab, "new")
        expect_status(tab, "3 of 3")
        expect(tab.get_by_label("Model")).to_have_value("pci")
        assert {row["model"] for row in rows(tab)} == {"pci"}
