import pytest

from fgvc_bench.harness.client import process_pool
from fgvc_bench.models.stub import stub_bundle
from fgvc_bench.suites import stress


@pytest.mark.slow
def test_the_stress_benchmarks_count_what_they_claim(tmp_path):
    tiny = stub_bundle(tmp_path / "tiny", 32)
    with process_pool(1) as pool:
        rows = stress.measure_endurance(pool, tiny, 1, tmp_path).rows
    assert [row["Workers"] for row in rows] == [1] * 5 + [2] * 5
    assert all(row["Requests, at least"] > 0 < row["Open files"] for row in rows)
    assert [row["Files"] for row in stress.measure_folders(tiny, 30, tmp_path).rows] == [3, 30]
    assert len((tmp_path / "30-files.csv").read_text().splitlines()) == 31
