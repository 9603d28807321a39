"""`fgvc-eval`'s report, on a phone."""

import pytest
from playwright.sync_api import expect

import fgvc
from fgvc_bench.evaluation.cli import eval_command
from tests.serve.http.page.helpers import words_broken
from tests.support import photos_in, relabelled

LABELS = ["Great_Crested_Flycatcher", "Northern Roughwinged Swallow", "<b>_Pelagic_Cormorant"]


@pytest.mark.slow
def test_names_wrap_between_words_and_photos_left_out_are_counted(tab, bundle_of, birds, tmp_path):
    bundle = relabelled(bundle_of("dcl"), tmp_path / "dcl", LABELS)
    photo = photos_in(birds / "test")[0]
    answer = fgvc.load(bundle).classify(photo).label
    for label, count in zip(sorted(LABELS, key=answer.__eq__), (5, 4, 1), strict=True):
        (folder := tmp_path / "data/test" / label).mkdir(parents=True)
        for copy in range(count):
            # Bytes after its end make each another file with the same answer.
            content = photo.read_bytes() + f"{label} {copy}".encode()
            (folder / f"{copy}.jpg").write_bytes(content)
    eval_command(bundle, tmp_path / "data", tmp_path / "out")

    tab.goto((tmp_path / "out/report.html").as_uri())
    expect(tab.locator("h4:has(bdi) small")).to_have_text(["showing 4 of 5", "4"])
    expect(tab.locator("figure.wrong")).to_have_count(8)
    expect(tab.locator("td:first-child")).to_have_count(3)
    assert sorted(tab.locator("td:first-child").all_inner_texts()) == sorted(LABELS)
    assert not words_broken(tab, "bdi, th")
    assert tab.locator(".scrolls").evaluate("(table) => table.scrollWidth <= table.clientWidth")
