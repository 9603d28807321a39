import shutil

import pytest

from fgvc.bundle import Bundle
from fgvc.errors import FgvcError
from fgvc_bench.harness import scoring
from fgvc_bench.suites.methods import Setup, compare_methods
from tests.support import BACKBONE


@pytest.mark.slow
def test_methods_scores_over_http_and_continues_where_it_stopped(birds, tmp_path, monkeypatch):
    monkeypatch.setattr("fgvc_bench.suites.methods._TIMING_SECONDS", 0.1)
    setup = Setup(birds, BACKBONE, 64, 1, "none")
    compare_methods(["baseline"], setup, tmp_path)
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*/model.*")}
    rows = compare_methods(["dcl"], setup, tmp_path)[0].rows
    assert [row["Method"] for row in rows] == ["baseline", "dcl"]
    assert all(row["Top-1 % over HTTP"] == pytest.approx(row["Training model"]) for row in rows)
    assert len(finished) == (4 if scoring.float_variant() == "fp16" else 3)
    assert finished == {path: path.stat().st_mtime_ns for path in finished}

    assert Bundle.open(tmp_path / "dcl/bundle").manifest.preprocessing.resize == "crop"

    shutil.rmtree(tmp_path / "baseline/run")
    with pytest.raises(FgvcError, match="another model"):
        compare_methods(["baseline"], setup._replace(epochs=2), tmp_path)


@pytest.mark.slow
def test_methods_that_zoom_are_not_scored_twice(birds, tmp_path, monkeypatch):
    monkeypatch.setattr("fgvc_bench.suites.methods._TIMING_SECONDS", 0.1)
    setup = Setup(birds, BACKBONE, 64, 1, "none", "zoom")
    assert "--resize zoom" in compare_methods(["baseline"], setup, tmp_path)[0].notes[0]
    scored = (tmp_path / "baseline/scores.json").stat().st_mtime_ns
    compare_methods(["baseline"], setup, tmp_path)
    assert (tmp_path / "baseline/scores.json").stat().st_mtime_ns == scored
