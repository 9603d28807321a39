"""Against a real LitServe, briefly. No test here asserts a speed."""

import numpy as np
import pytest
from PIL import ExifTags, Image

import fgvc
from fgvc.bundle.probes import probe_images
from fgvc.errors import FgvcError
from fgvc_bench.harness.candidates import Setting, litserve, stub_peer
from fgvc_bench.harness.client import process_pool
from fgvc_bench.models.stub import stub_bundle
from fgvc_bench.suites.peers import Comparison, _require_agreement
from fgvc_export.exporting import Formats, export
from tests.support import encoded


@pytest.fixture(scope="module")
def comparison():
    with process_pool(1) as pool:
        yield Comparison(pool, seconds=0.5, rounds=1)


@pytest.fixture
def one_setting(monkeypatch):
    monkeypatch.setattr("fgvc_bench.harness.candidates._grid", lambda _: [Setting(1, 4)])


@pytest.mark.slow
def test_a_trained_bundle_is_compared_with_its_peers_in_float_and_int8(
    comparison, learned_run, tmp_path, one_setting
):
    bundle = export(learned_run, tmp_path / "bundle", Formats(int8=True, max_drop=20))
    sections = list(comparison.on_cpu(learned_run, bundle, tmp_path, scored=True))
    assert [len(section.rows) for section in sections] == [3, 2, 2, 2]
    for ours, *theirs in (section.rows for section in sections):
        for row in theirs:
            assert row["fgvc / this"] == pytest.approx(ours["Requests/s"] / row["Requests/s"])
    assert all(row["Top-1 %"] > 70 for section in sections[::2] for row in section.rows)


@pytest.mark.slow
def test_the_gpus_peer_gives_our_answers(comparison, run_of, bundle_of, one_setting):
    """Its code runs on the CPU here, where torchvision decodes without nvJPEG."""
    _, peer = comparison.on_gpu(run_of("dcl"), bundle_of("dcl"), "cpu").rows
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
