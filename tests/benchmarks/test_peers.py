"""The comparison runs for real, briefly, against a real LitServe. Nothing here judges a speed."""

import numpy as np
import pytest
from PIL import ExifTags, Image

import fgvc
from fgvc.bundle.probes import probe_images
from fgvc.errors import FgvcError
from fgvc_bench.harness.client import process_pool
from fgvc_bench.harness.contenders import Setting, free_peer, litserve
from fgvc_bench.models.free import free_bundle
from fgvc_bench.suites.compiled import race_compiled
from fgvc_bench.suites.peers import Race, _require_agreement
from fgvc_export.exporting import Formats, export
from tests.support import encoded


@pytest.fixture(scope="module")
def race():
    with process_pool(1) as pool:
        yield Race(pool, seconds=0.5, rounds=1)


@pytest.fixture
def one_setting(monkeypatch):
    monkeypatch.setattr("fgvc_bench.harness.contenders._grid", lambda _: [Setting(1, 4)])


@pytest.mark.slow
def test_a_trained_bundle_races_its_peers_in_float_and_int8(
    race, learned_run, tmp_path, one_setting
):
    bundle = export(learned_run, tmp_path / "bundle", Formats(int8=True, max_drop=20))
    sections = list(race.on_cpu(learned_run, bundle, tmp_path, scored=True))
    assert [len(section.rows) for section in sections] == [3, 2, 2, 2]
    for ours, *theirs in (section.rows for section in sections):
        for row in theirs:
            assert row["fgvc / this"] == pytest.approx(ours["Requests/s"] / row["Requests/s"])
    assert all(row["Top-1 %"] > 70 for section in sections[::2] for row in section.rows)


@pytest.mark.slow
def test_the_gpus_peer_gives_our_answers(race, run_of, bundle_of, one_setting):
    """Its code runs on the CPU here, where torchvision decodes without nvJPEG."""
    _, peer = race.on_gpu(run_of("dcl"), bundle_of("dcl"), "cpu").rows
    assert peer["Agreeing %"] > 90


@pytest.mark.slow
def test_compiled_pytorch_is_raced(run_of, bundle_of):
    """On the CPU here."""
    ours, peer = race_compiled(run_of("dcl"), bundle_of("dcl"), ["cpu"], 0.1, "cpu").rows
    assert ours["% of compiled"] == pytest.approx(100 * ours["Images/s"] / peer["Images/s"])


def test_a_peer_with_other_answers_gets_no_ratio(tmp_path):
    bundle = free_bundle(tmp_path / "free", 64)
    photos = [np.full((64, 64, 3), colour, np.uint8) for colour in np.eye(3) * 255]
    answers, peer = fgvc.load(bundle.folder).classify(photos), litserve("Other", free_peer(bundle))
    assert _require_agreement(peer, answers, answers) == 1
    with pytest.raises(FgvcError, match="Other agrees with fgvc on only 33%"):
        _require_agreement(peer, answers, answers[::-1])


def test_the_peer_turns_photos_upright(tmp_path):
    prepare, exif = free_peer(free_bundle(tmp_path / "free", 32)).transform(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    (pixels,) = probe_images(1, 48, 48)
    assert prepare(encoded(pixels[::-1, ::-1].copy(), exif=exif)).equal(prepare(encoded(pixels)))
