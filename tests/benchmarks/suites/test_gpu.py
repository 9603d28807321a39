import pytest
import torch

from fgvc.errors import FgvcError
from fgvc_bench.harness.targets import Target
from fgvc_bench.models.untrained import Model
from fgvc_bench.suites import gpu
from tests.support import BACKBONE


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_the_gpu_benchmark_names_what_is_missing(tmp_path):
    with pytest.raises(FgvcError, match=r"NVIDIA driver|\[gpu\]"):
        gpu.check_gpu(tmp_path, Model(BACKBONE, 64), 50, 1)


def test_a_glance_is_checked_against_its_own_training_model(untrained_zoom):
    """On the CPU here."""
    rows = gpu._check([untrained_zoom], [Target("cpu", "fp32")]).rows
    assert [row["Graph"] for row in rows] == ["model", "small"]


@pytest.mark.slow
def test_a_zoom_meets_the_gpus_peer_at_the_assumed_share(
    untrained_zoom, run_of, one_setting, monkeypatch
):
    """On the CPU here, where torchvision decodes without nvJPEG."""
    monkeypatch.setattr(gpu, "_HTTP_SECONDS", 0.3)
    section = gpu._compare_over_http(run_of("dcl"), untrained_zoom, 25, "cpu")
    assert section.rows[0]["Full model %"] == pytest.approx(25, abs=10)
    assert "one pass of test_resnet at 128 px" in section.notes[0]
    assert "25 % go on" in section.notes[-1]
