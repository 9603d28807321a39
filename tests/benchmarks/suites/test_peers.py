"""Against a real LitServe, briefly. No test here asserts a speed."""

from contextlib import nullcontext

import numpy as np
import pytest
from PIL import ExifTags, Image

import fgvc
from fgvc.bundle.probes import probe_images
from fgvc.errors import FgvcError
from fgvc_bench.harness.candidates import Candidate, Setting, litserve, stub_peer
from fgvc_bench.harness.client import Traffic, process_pool
from fgvc_bench.harness.contest import Exported, Uploads, trained_contest
from fgvc_bench.harness.uploads import generated_uploads
from fgvc_bench.models.stub import stub_bundle
from fgvc_bench.suites.peers import Comparison, _require_agreement
from fgvc_export.exporting import Formats, export
from tests.support import encoded


@pytest.fixture(scope="module")
def comparison():
    with process_pool(1) as pool:
        yield Comparison(pool, seconds=0.5, rounds=1)


@pytest.fixture(autouse=True)
def few_large_uploads(monkeypatch):
    monkeypatch.setattr("fgvc_bench.harness.contest.UPLOADS", 3)


@pytest.mark.slow
def test_a_trained_bundle_is_compared_with_its_peers_in_float_and_int8(
    comparison, learned_run, tmp_path, one_setting
):
    bundle = export(learned_run, tmp_path / "bundle", Formats(int8=True, max_drop=20))
    contest = trained_contest(Exported(learned_run, bundle), None, None)
    sections = list(comparison.on_cpu(contest, tmp_path))
    assert [len(section.rows) for section in sections] == [3, 2, 2, 2]
    for ours, *theirs in (section.rows for section in sections):
        for row in theirs:
            assert row["fgvc / this"] == pytest.approx(ours["Requests/s"] / row["Requests/s"])
    assert all(row["Top-1 %"] > 70 for section in sections[::2] for row in section.rows)


@pytest.mark.slow
def test_a_zoom_is_compared_with_another_network_by_accuracy(
    comparison, zoom, learned_run, birds, tmp_path, one_setting
):
    theirs = Exported(learned_run, export(learned_run, tmp_path / "bundle", Formats()))
    small, large = comparison.on_cpu(trained_contest(zoom, theirs, None), tmp_path)
    ours, peer, full, smaller = small.rows
    assert "Agreeing %" not in small.headings
    assert peer["Server"].endswith("one pass at 64 px")
    assert smaller["Server"].endswith("full model at 128 px")
    assert peer["Top-1 %"] > 70
    assert peer["Against fgvc (95 %)"].points == pytest.approx(peer["Top-1 %"] - ours["Top-1 %"])
    assert full["Full model %"] == 100
    assert [row["Server"] for row in large.rows] == [ours["Server"], peer["Server"]]


def test_each_set_of_uploads_gets_the_peers_best_setting_for_it(monkeypatch):
    """With stand-ins for the servers, whose rates are fixed."""
    one, two = Setting(1, 1), Setting(2, 1)
    rates = {(one, b"s"): 5, (two, b"s"): 4, (one, b"l"): 1, (two, b"l"): 2}
    rates |= {(None, b"s"): 10, (None, b"l"): 10}
    monkeypatch.setattr("fgvc_bench.suites.peers.classify_all", lambda *_: [])
    monkeypatch.setattr("fgvc_bench.suites.peers._require_agreement", lambda *_: 1)
    monkeypatch.setattr(
        Comparison, "_saturate", lambda _, at, n, bodies, s: Traffic(rates[at, bodies[0]], [1], 0)
    )
    servers = [Candidate("fgvc", nullcontext, [None]), Candidate("Peer", nullcontext, [one, two])]
    uploads = [Uploads("small", [b"s"]), Uploads("large", [b"l"])]
    sections = Comparison(None, 1, 2).compare("Case", None, "", servers, uploads)
    peers = [section.rows[1] for section in sections]
    assert [(p["Workers, batch"], p["fgvc / this"]) for p in peers] == [("1, 1", 2), ("2, 1", 5)]


@pytest.mark.slow
def test_the_gpus_peer_gives_our_answers(comparison, run_of, bundle_of, one_setting):
    """Its code runs on the CPU here, where torchvision decodes without nvJPEG."""
    _, peer = comparison.on_gpu(run_of("dcl"), bundle_of("dcl"), generated_uploads(), "cpu").rows
    assert peer["Agreeing %"] > 90


def test_a_peer_with_other_answers_gets_no_ratio(tmp_path):
    bundle = stub_bundle(tmp_path / "free", 64)
    photos = [np.full((64, 64, 3), colour, np.uint8) for colour in np.eye(3) * 255]
    answers, peer = fgvc.load(bundle.folder).classify(photos), litserve("Other", stub_peer(bundle))
    assert _require_agreement(peer, answers, answers) == 1
    with pytest.raises(FgvcError, match="Other agrees with fgvc on only 33%"):
        _require_agreement(peer, answers, answers[::-1])


def test_the_peer_turns_photos_upright(tmp_path):
    prepare, exif = stub_peer(stub_bundle(tmp_path / "free", 32)).transform(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    (pixels,) = probe_images(1, 48, 48)
    assert prepare(encoded(pixels[::-1, ::-1].copy(), exif=exif)).equal(prepare(encoded(pixels)))
