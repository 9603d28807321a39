"""The `v100` fixture is a stand-in for torch's view of a GPU."""

import pytest
import torch

from fgvc.errors import RuntimeUnavailableError
from fgvc_train.engine.device import choose_device


@pytest.fixture
def v100(monkeypatch):
    def install(kernels):
        answers = {
            "is_available": True,
            "device_count": 1,
            "get_arch_list": kernels,
            "get_device_capability": (7, 0),
            "get_device_name": "Tesla V100",
            "is_bf16_supported": False,
            "set_device": None,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)

    return install


def test_a_gpu_that_torch_has_no_kernels_for_is_named(v100, caplog):
    v100(["sm_75", "sm_90a", "sm_120", "compute_120"])
    assert not choose_device().is_gpu
    assert "The Tesla V100 is too old: it has compute capability 7.0" in caplog.text
    with pytest.raises(RuntimeUnavailableError, match=r"need 7\.5 or more"):
        choose_device("cuda")


def test_an_older_build_of_torch_still_trains_on_it(v100):
    v100(["sm_50", "sm_70", "sm_90"])
    assert choose_device().precision == torch.half


def test_asking_for_a_gpu_that_is_not_there_names_the_cause():
    with pytest.raises(RuntimeUnavailableError, match=r"without CUDA|nvidia-smi"):
        choose_device("cuda:99")
