"""However a run is stopped, it goes on to the weights of an unbroken one."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import threading
from dataclasses import replace

import pytest
import torch

from fgvc_train.config.request import TrainingRequest
from fgvc_train.engine import loop
from fgvc_train.errors import DataError, RunError
from fgvc_train.methods import METHODS
from fgvc_train.run import Run
from fgvc_train.run.checkpoint import read_checkpoint
from fgvc_train.run.tensors import save_tensors
from fgvc_train.training import train
from tests.support import build, tiny_request, weights_of

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "fgvc_train.training", "sklearn.cluster"])


def assert_same_weights(folder, run):
    torch.testing.assert_close(
        weights_of(folder), weights_of(run.folder), atol=0, rtol=0, equal_nan=True
    )


def in_process(function, *arguments):
    process = PROCESSES.Process(target=function, args=arguments)
    process.start()
    process.join(120)
    return process.exitcode


def train_until_killed(request, delay):
    """With a checkpoint before every step, so that kills also fall into their writing."""
    loop._SECONDS_BETWEEN_SAVES = loop._WORK_PER_SAVE = 0
    save = loop.Trainer._save

    def save_and_arm(trainer):
        if trainer.done >= first + 2:
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
        save(trainer)

    checkpoint = read_checkpoint(request.out / "checkpoint.safetensors")
    first = checkpoint[1].step if checkpoint else 0
    loop.Trainer._save = save_and_arm
    train(request)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_after_kill_9(method, birds, run_of, tmp_path):
    request, delays = tiny_request(method, birds, tmp_path, resume=True), random.Random(0)
    for longest in 0.01, 0.1, 0.3:
        if not (tmp_path / "model.safetensors").exists():
            assert in_process(train_until_killed, request, delays.uniform(0, longest)) == -9
    assert_same_weights(train(request).folder, run_of(method))
    assert {path.name for path in tmp_path.iterdir()} == {
        path.name for path in run_of(method).folder.iterdir()
    }


def interrupted(request, monkeypatch, step=3, number=signal.SIGINT):
    """A real signal, in the middle of that step."""
    set_rates = loop.set_rates
    steps = iter(range(1, 999))

    def signalling(*arguments):
        if next(steps) == step:
            signal.raise_signal(number)
        set_rates(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "set_rates", signalling)
        with pytest.raises(KeyboardInterrupt):
            train(request)
    return replace(request, resume=True)


@pytest.mark.parametrize(("step", "number"), [(3, signal.SIGINT), (4, signal.SIGTERM), (8, 2)])
def test_ctrl_c_saves_the_step_that_it_falls_into(
    step, number, birds, run_of, tmp_path, monkeypatch
):
    request = interrupted(tiny_request("dcl", birds, tmp_path), monkeypatch, step, number)
    assert read_checkpoint(tmp_path / "checkpoint.safetensors")[1].step == step
    with pytest.raises(RunError, match="--resume"):
        Run.open(tmp_path).load_model()
    assert_same_weights(train(request).folder, run_of("dcl"))


def train_on_a_full_disk(request):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    with pytest.raises(RunError, match=r"File too large.*--resume"):
        train(request)


def test_after_a_write_that_does_not_fit(birds, run_of, tmp_path, monkeypatch):
    request = interrupted(tiny_request("dcl", birds, tmp_path), monkeypatch)
    assert in_process(train_on_a_full_disk, request) == 0
    assert read_checkpoint(tmp_path / "checkpoint.safetensors")[1].step == 3
    assert_same_weights(train(request).folder, run_of("dcl"))


def test_what_is_not_repeated_stays_as_it_was_and_the_photos_may_move(
    birds, run_of, tmp_path, monkeypatch
):
    interrupted(tiny_request("dcl", birds, tmp_path / "run"), monkeypatch)
    moved = shutil.copytree(birds, tmp_path / "moved")
    run = train(TrainingRequest("dcl", moved, tmp_path / "run", device="cpu", resume=True))
    assert_same_weights(run.folder, run_of("dcl"))
    assert run.photos().root == moved


def test_other_settings_or_photos_are_refused(birds, tmp_path, monkeypatch):
    data = shutil.copytree(birds, tmp_path / "data")
    request = interrupted(tiny_request("dcl", data, tmp_path / "run"), monkeypatch)
    save_tensors(tmp_path / "start.safetensors", build("dcl").backbone.network.state_dict())
    for fields, message in [
        ({"changes": {"epochs": 3}}, "epochs was 2"),
        ({"changes": {"tiles": 2}}, "tiles was None"),
        ({"seed": 1}, "seed was 0"),
        ({"method": "pci"}, "method was dcl"),
        ({"recipe": "paper"}, "recipe was auto"),
        ({"weights": str(tmp_path / "start.safetensors")}, "weights was none"),
        ({"resume": False}, "Continue it with --resume"),
    ]:
        with pytest.raises(RunError, match=message):
            train(replace(request, **fields))
    photo = next(data.glob("train/*/*.jpg"))
    photo.rename(photo.with_name("new.jpg"))
    with pytest.raises(DataError, match=rf"Gone or changed: \S.*{photo.name}\. New: \S.*new.jpg"):
        train(request)
