import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fgvc_bench.harness.structure import structure_of
from fgvc_bench.harness.timing import Ratio, interleave
from fgvc_bench.models.heavier import HeavierRun
from fgvc_bench.models.subjects import Target
from fgvc_bench.suites import overhead
from fgvc_bench.suites.overhead import Ratios, Rivals
from fgvc_export.exporting import Formats, export
from fgvc_train.methods import METHODS
from fgvc_train.run import Run
from tests.support import SIZE, build

SAME, SLOWER, WIDE = (
    Ratio(value=(low + high) / 2, low=low, high=high)
    for low, high in [(0.99, 1.01), (1.04, 1.06), (0.97, 1.01)]
)


@pytest.fixture(scope="module")
def rivals(run_of, bundle_of, tmp_path_factory):
    baseline = run_of("baseline")
    heavier = HeavierRun(baseline.folder, baseline.config)
    bundle = export(heavier, tmp_path_factory.mktemp("heavier"), Formats(fp16=True))
    return Rivals(bundle_of("dcl"), bundle_of("baseline"), bundle)


def macs(module, size):
    with FlopCounterMode(display=False) as counter:
        module(torch.zeros(1, 3, size, size))
    return counter.get_total_flops() / 2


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
    assert overhead.judge(ratios) == verdict
    assert overhead.overall(["verified", verdict]) == verdict


def test_dcls_files_have_the_baselines_structure_and_a_heavier_model_is_caught(rivals):
    section = overhead.compare_structure(rivals)
    assert section.verdict == "verified"
    assert {row["File"] for row in section.rows} == {"model.onnx", "model.fp16.onnx"}
    assert overhead.compare_structure(rivals._replace(dcl=rivals.heavier)).verdict == "refuted"
    blind = rivals._replace(heavier=rivals.baseline)
    assert overhead.compare_structure(blind).verdict == "inconclusive"


def test_each_batch_size_gets_three_intervals(rivals):
    section = overhead.compare_time(rivals, [Target("cpu", "fp32")], [1, 2], seconds=0.1)
    assert [row["Batch"] for row in section.rows] == [1, 2]
    for row in section.rows:
        for column in "DCL / baseline", "Control: itself", "Control: heavier":
            assert row[column].low < row[column].value < row[column].high


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50", "vit_small_patch14_dinov2"])
def test_the_control_has_about_a_tenth_more_work(backbone, monkeypatch, tmp_path):
    model = build("baseline", backbone, size=56).eval().requires_grad_(False)
    before = macs(model.deploy(), 56)
    monkeypatch.setattr(Run, "load_model", lambda _: model)
    assert 1.08 < macs(HeavierRun(tmp_path, model.config).load_model().deploy(), 56) / before < 1.15


@pytest.mark.parametrize("method", METHODS)
def test_a_files_macs_are_those_that_torch_counts(method, run_of, bundle_of):
    counted = macs(run_of(method).load_model().deploy(), SIZE)
    assert structure_of(bundle_of(method).folder / "model.onnx").macs == pytest.approx(
        counted, rel=1e-3
    )


def test_the_interval_covers_the_true_ratio():
    random = np.random.default_rng(0)
    ratios = [Ratio.of(random.normal(np.log(1.05), 0.02, size=8)) for _ in range(1000)]
    assert 930 <= sum(ratio.low <= 1.05 <= ratio.high for ratio in ratios) <= 970


def test_every_round_runs_each_call_in_a_new_order():
    log = []
    times = interleave({name: lambda name=name: log.append(name) for name in "abcdefgh"}, seconds=0)
    rounds = [tuple(log[start : start + 8]) for start in range(16, len(log), 8)]
    assert {len(values) for values in times.values()} == {len(rounds)}
    assert all(sorted(order) == list("abcdefgh") for order in rounds)
    assert len(set(rounds)) > 1
