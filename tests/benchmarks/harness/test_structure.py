import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fgvc_bench.harness.structure import structure_of
from fgvc_bench.models.heavier import HeavierRun
from fgvc_train.methods import METHODS
from fgvc_train.run import Run
from tests.support import SIZE, build


def macs(module, size):
    with FlopCounterMode(display=False) as counter:
        module(torch.zeros(1, 3, size, size))
    return counter.get_total_flops() / 2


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
