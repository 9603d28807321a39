import shutil

import pytest

from fgvc_bench.harness.targets import Target
from fgvc_bench.harness.timing import Ratio
from fgvc_bench.models.heavier import HeavierRun
from fgvc_bench.suites import overhead
from fgvc_bench.suites.overhead import Bundles, Ratios
from fgvc_export.exporting import Formats, export
from tests.support import BACKBONE

SAME, SLOWER, WIDE = (
    Ratio(value=(low + high) / 2, low=low, high=high)
    for low, high in [(0.99, 1.01), (1.04, 1.06), (0.97, 1.01)]
)


@pytest.fixture(scope="module")
def bundles(run_of, bundle_of, tmp_path_factory):
    baseline = run_of("baseline")
    heavier = HeavierRun(baseline.folder, baseline.config)
    bundle = export(heavier, tmp_path_factory.mktemp("heavier"), Formats(fp16=True))
    return Bundles(bundle_of("dcl"), bundle_of("baseline"), bundle)


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        (Ratios(dcl=SAME, itself=SAME, heavier=SLOWER), "verified"),
        (Ratios(dcl=SLOWER, itself=SAME, heavier=SLOWER), "refuted"),
        (Ratios(dcl=WIDE, itself=SAME, heavier=SLOWER), "inconclusive"),
        (Ratios(dcl=SAME, itself=WIDE, heavier=SLOWER), "inconclusive"),
        (Ratios(dcl=SAME, itself=SAME, heavier=SAME), "inconclusive"),
        (Ratios(dcl=SAME, itself=SAME, heavier=WIDE), "inconclusive"),
    ],
)
def test_verified_needs_a_narrow_interval_and_both_controls(ratios, verdict):
    assert overhead.time_verdict(ratios) == verdict
    assert overhead.overall(["verified", verdict]) == verdict


def test_dcls_files_have_the_baselines_structure_and_a_heavier_model_is_caught(bundles):
    section = overhead.compare_structure(bundles)
    assert section.verdict == "verified"
    assert {row["File"] for row in section.rows} == {"model.onnx", "model.fp16.onnx"}
    assert overhead.compare_structure(bundles._replace(dcl=bundles.heavier)).verdict == "refuted"
    blind = bundles._replace(heavier=bundles.baseline)
    assert overhead.compare_structure(blind).verdict == "inconclusive"


@pytest.mark.slow
def test_dcls_glance_must_be_the_baselines_too(tmp_path):
    bundles = overhead.make_bundles(tmp_path, BACKBONE, 64, Formats(), "zoom")
    section = overhead.compare_structure(bundles)
    assert section.verdict == "verified"
    assert [r["File"] for r in section.rows if r["Model"] == "dcl"] == ["model.onnx", "small.onnx"]
    assert len(overhead.compare_time(bundles, [Target("cpu", "fp32")], [1], 0.1).rows) == 1
    shutil.copy(bundles.dcl.folder / "model.onnx", bundles.dcl.folder / "small.onnx")
    assert overhead.compare_structure(bundles).verdict == "refuted"


def test_each_batch_size_gets_three_intervals(bundles):
    section = overhead.compare_time(bundles, [Target("cpu", "fp32")], [1, 2], seconds=0.1)
    assert [row["Batch"] for row in section.rows] == [1, 2]
    for row in section.rows:
        for column in "DCL / baseline", "Control: itself", "Control: heavier":
            assert row[column].low < row[column].value < row[column].high
