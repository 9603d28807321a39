import os
from collections import Counter
from dataclasses import replace

import pytest
import torch

from fgvc.errors import RuntimeUnavailableError
from fgvc_train import loop
from fgvc_train.device import choose_device
from fgvc_train.errors import RunError, SettingsError
from fgvc_train.evaluation import accuracies
from fgvc_train.feed import Feed
from fgvc_train.methods import METHODS
from fgvc_train.methods.base import Phase
from fgvc_train.recipe import Recipe
from fgvc_train.run import Run, load_tensors, save_tensors
from fgvc_train.schedule import plan
from fgvc_train.training import train
from tests.support import build, command, tiny_request, validation_top1


def interrupted(request, monkeypatch):
    """Stop as Ctrl-C would, just after the first checkpoint."""

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop.Trainer, "_log_epoch", interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(request)
    return replace(request, resume=True)


@pytest.mark.parametrize("method", ["baseline", "dcl"])
def test_it_learns_and_the_stored_model_is_the_trained_one(method, birds, tmp_path):
    changes = {"epochs": 25, "lr": 3e-3, "head_lr_factor": 1}
    run = train(tiny_request(method, birds, tmp_path, size=64, changes=changes, device="auto"))
    model = run.load_model()
    feed = Feed(run.photos(), run.config, model.normalise, choose_device("cpu"))
    assert accuracies(model, feed.plain("val"))["top1"] == validation_top1(run)
    assert accuracies(model, feed.plain("test"))["top1"] > 75
    assert not run.checkpoint_file.exists()


@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(
    method, birds, run_of, tmp_path, monkeypatch
):
    request = interrupted(tiny_request(method, birds, tmp_path), monkeypatch)
    with pytest.raises(RunError, match="--resume"):
        Run.open(tmp_path).load_model()
    resumed, unbroken = (
        load_tensors(run.weights_file)[0] for run in (train(request), run_of(method))
    )
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0, equal_nan=True)


def test_resuming_with_other_settings_or_photos_is_refused(birds, tmp_path, monkeypatch):
    request = interrupted(tiny_request("dcl", birds, tmp_path), monkeypatch)
    with pytest.raises(RunError, match="epochs was 2"):
        train(replace(request, changes={**request.changes, "epochs": 3}))
    with pytest.raises(RunError, match="seed was 0"):
        train(replace(request, seed=1))
    save_tensors(tmp_path / "start.safetensors", build("dcl").backbone.network.state_dict())
    with pytest.raises(RunError, match="weights was none"):
        train(replace(request, weights=str(tmp_path / "start.safetensors")))
    with pytest.raises(RunError, match="Continue it with --resume"):
        train(replace(request, resume=False))
    with pytest.raises(RunError, match="not those"):
        train(replace(request, data=birds / "train"))


def test_neither_a_run_nor_other_files_are_overwritten(birds, run_of, tmp_path):
    with pytest.raises(RunError, match=r"overwritten\. Choose"):
        train(tiny_request("dcl", birds, run_of("dcl").folder))
    (tmp_path / "model.safetensors").write_text("the user's")
    with pytest.raises(RunError, match="another --out"):
        train(tiny_request("dcl", birds, tmp_path, resume=True))


def test_a_failed_write_spares_the_last_checkpoint(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    path = tmp_path / "checkpoint.safetensors"
    save_tensors(path, {"step": torch.tensor(1)})
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        save_tensors(path, {"step": torch.tensor(2)})
    assert load_tensors(path)[0]["step"] == 1
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("changes", [{"lr": 1e30}, {"lr": 1e30, "epochs": 1, "batch_size": 99}])
def test_a_diverging_run_stops_even_in_its_last_step(birds, tmp_path, changes):
    with pytest.raises(RunError, match="--lr"):
        train(tiny_request("baseline", birds, tmp_path, changes=changes))
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"changes": {"tile": 2}}, "It has: tiles"),
        ({"changes": {"epochs": 0}}, "epochs"),
        ({"changes": {"zoom": [1.2, 0.7]}}, "zoom"),
        ({"changes": {"lr_steps": [60, 120]}}, "lr_steps"),
        ({"size": 200}, "multiple of 32"),
        ({"size": 0}, "size"),
    ],
)
def test_bad_settings_are_named_and_leave_no_folder(birds, tmp_path, fields, message):
    with pytest.raises(SettingsError, match=message):
        train(tiny_request("dcl", birds, tmp_path / "run", **fields))
    assert not (tmp_path / "run").exists()


def test_asking_for_a_gpu_that_is_not_there_names_the_cause():
    with pytest.raises(RuntimeUnavailableError, match=r"without CUDA|nvidia-smi"):
        choose_device("cuda:99")


def test_phases_share_the_steps_and_each_gets_at_least_one():
    first, second = Phase("first", 3, [], None), Phase("second", 1, [], None)
    steps = plan([first, second, first, second], 404)
    assert Counter(step.phase.name for step in steps) == {"first": 302, "second": 102}
    assert sum(step.begins_phase for step in steps) == 4
    progress = [step.progress for step in steps if step.phase is second]
    assert progress == pytest.approx([(index + 0.5) / 102 for index in range(102)])
    assert len(plan([first, second, first], 2)) == 3


def test_rate_schedules():
    stepped = Recipe(epochs=180, lr=1, lr_steps=(1 / 3, 2 / 3))
    assert [stepped.lr_factor(epoch / 180) for epoch in (59, 60, 120)] == pytest.approx(
        [1, 0.1, 0.01]
    )
    cosine = Recipe(epochs=1, lr=1, warmup=0.2)
    assert [cosine.lr_factor(at) for at in (0.1, 0.2, 0.6, 1)] == pytest.approx([0.5, 1, 0.5, 0])


def test_an_error_reaches_the_user_as_a_message(tmp_path):
    result = command("train", "--method", "dlc", "--data", tmp_path)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: There is no method 'dlc'")
