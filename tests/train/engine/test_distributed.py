"""Two real processes under torchrun. Run as a script, this file is what they do."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fgvc_train import training
from fgvc_train.errors import RunError
from fgvc_train.methods import METHODS
from fgvc_train.run.tensors import save_tensors
from tests.support import on_loopback_alone, tiny_request, weights_of

COMPARED = "dcl", "crossx", "pci"


def request_for(method, data, out):
    # Adam would magnify the rounding in a gradient that is all but zero.
    changes = {"epochs": 1, "balance": True, "warm_start": method not in COMPARED}
    changes |= {"optimizer": "sgd"} if method in COMPARED else {}
    return tiny_request(
        method, data, out / method, size=64, changes=changes, cascade=method == "baseline"
    )


def distance(backbone, weights):
    pairs = backbone.named_parameters("backbone")
    return torch.cat([(weight - weights[name]).flatten() for name, weight in pairs]).norm()


@pytest.fixture(scope="module")
def launched(birds, tmp_path_factory):
    out = tmp_path_factory.mktemp("distributed")
    torchrun = sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"
    words = on_loopback_alone(*torchrun, "--nproc-per-node", 2, __file__, birds, out)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr
    return out


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_both_processes_end_with_the_same_model_and_only_the_first_writes(method, launched):
    own = weights_of(launched / "kept" / method)
    torch.testing.assert_close(own, weights_of(launched / "0" / method), atol=0, rtol=0)
    assert not (launched / "1").exists()


@pytest.mark.parametrize("method", COMPARED)
@pytest.mark.slow
def test_two_processes_learn_what_one_does_in_two_passes(method, launched, birds, tmp_path):
    """Batch norms' running statistics differ, so methods with frozen phases cannot be compared."""
    run = training.train(replace(request_for(method, birds, tmp_path), accumulate=2))
    together, alone = weights_of(launched / "0" / method), run.load_model()
    start = weights_of(launched / "start" / method)
    for name, weight in alone.named_parameters():
        torch.testing.assert_close(together[name], weight, atol=2e-4, rtol=1e-2)
    # Small updates would pass that tolerance, so the two must also agree on the update itself.
    assert distance(alone.backbone, together) < 0.05 * distance(alone.backbone, start)


@pytest.mark.slow
def test_a_first_stage_is_trained_too(launched):
    start, kept, stored = (
        weights_of(launched / folder)
        for folder in ("start/small", "kept/small", "0/baseline/small")
    )
    torch.testing.assert_close(kept, stored, atol=0, rtol=0)
    # The warm start sets only the head, so this layer moves only by gradient steps.
    assert not torch.equal(stored["to_teacher.weight"], start["to_teacher.weight"])


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:])
    rank, train = os.environ["RANK"], training.Trainer.train

    def keep(trainer, moment):
        if rank == "1":
            folder = out / moment / trainer.run.folder.name
            folder.mkdir(parents=True)
            save_tensors(folder / "model.safetensors", trainer.model.state_dict())

    def train_and_keep(trainer):
        keep(trainer, "start")
        train(trainer)
        keep(trainer, "kept")

    training.Trainer.train = train_and_keep
    for name in METHODS:
        # As on two machines that share no folder.
        training.train(request_for(name, data, out / rank))
    with pytest.raises(RunError, match="not empty"):  # The first one's error is everyone's.
        training.train(request_for("dcl", data, out / rank))
