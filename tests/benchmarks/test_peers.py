"""The comparison runs for real, briefly, against a real LitServe. Nothing here judges a speed."""

from dataclasses import replace

import pytest

from fgvc.errors import FgvcError
from fgvc_bench.client import process_pool
from fgvc_bench.contenders import Setting, fgvc_server, free_peer, litserve
from fgvc_bench.free import free_bundle
from fgvc_bench.peers import Race
from fgvc_bench.uploads import generated_uploads
from fgvc_export.exporting import Formats, export


@pytest.fixture(scope="module")
def race():
    with process_pool(1) as pool:
        yield Race(pool, seconds=0.5, rounds=1)


def test_a_trained_bundle_races_both_peers(race, learned_run, tmp_path, monkeypatch):
    monkeypatch.setattr("fgvc_bench.contenders._grid", lambda: [Setting(1, 4)])
    bundle = export(learned_run, tmp_path / "bundle", Formats(int8=True, max_drop=20))
    ours, *theirs = race.trained(learned_run, bundle, tmp_path).rows
    assert len(theirs) == 2
    for row in theirs:
        assert row["fgvc / this"] == pytest.approx(ours["Requests/s"] / row["Requests/s"])
        assert row["Top-1 %"] > 70


def test_a_peer_with_other_answers_gets_no_ratio(race, tmp_path):
    bundle = free_bundle(tmp_path / "free", 64)
    swapped = free_peer(bundle).model_copy(update={"labels": ("blue", "red", "green")})
    contenders = [
        contender._replace(settings=[Setting(1, 1)])
        for contender in (fgvc_server("fgvc", bundle), litserve("Swapped", swapped))
    ]
    with pytest.raises(FgvcError, match="Swapped agrees with fgvc on only"):
        replace(race, seconds=0.3).compare("", "", contenders, generated_uploads(count=16))
