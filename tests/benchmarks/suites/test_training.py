import pytest

from fgvc_bench.suites.scanning import measure_scanning
from fgvc_bench.suites.training import compare_training
from tests.support import BACKBONE


def test_training_is_compared_with_a_plain_loop_and_scanning_is_timed(tmp_path, monkeypatch):
    monkeypatch.setattr("fgvc_bench.suites.training._SIZES", {"small": (200, 150)})
    (row,) = compare_training(tmp_path, BACKBONE, 32, photos=32, rounds=1).rows
    assert row["Ratio"] == pytest.approx(row["fgvc, photos/s"] / row["Plain loop, photos/s"])
    (row,) = measure_scanning(tmp_path, 200).rows
    assert row["Files"] == len(list(tmp_path.glob("many/*/*.jpg"))) == 200
