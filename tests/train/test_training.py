import csv
import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fgvc.bundle.probes import probe_images
from fgvc.errors import RuntimeUnavailableError
from fgvc_bench.drawn import draw_birds
from fgvc_train.backbones import create_backbone
from fgvc_train.config.auto import auto_backbone, auto_lengths
from fgvc_train.config.recipe import Recipe
from fgvc_train.data.feed import Feed
from fgvc_train.engine.device import choose_device
from fgvc_train.engine.evaluation import accuracies
from fgvc_train.engine.schedule import create_optimizer, plan
from fgvc_train.errors import RunError, SettingsError
from fgvc_train.methods import METHODS
from fgvc_train.methods.base import Phase
from fgvc_train.methods.baseline import Baseline
from fgvc_train.run import Run
from fgvc_train.run.tensors import load_tensors, save_tensors
from fgvc_train.training import train
from tests.support import FAMILIES, build, command, encoded, tiny_request, validation_top1


@pytest.mark.parametrize("method", ["baseline", "dcl"])
def test_it_learns_and_the_stored_model_is_the_trained_one(method, learned_run, birds, tmp_path):
    changes = {"epochs": 25, "lr": 3e-3, "head_lr_factor": 1}
    request = tiny_request(method, birds, tmp_path, size=64, changes=changes, device="auto")
    run = learned_run if method == "baseline" else train(request)
    model = run.load_model()
    feed = Feed(run.photos(), run.config, model.normalise, choose_device("cpu"))
    assert accuracies(model, feed.plain("val"))["top1"] == validation_top1(run)
    assert accuracies(model, feed.plain("test"))["top1"] > 75
    assert not run.checkpoint_file.exists()


def test_neither_a_run_nor_other_files_are_overwritten(birds, run_of, tmp_path):
    with pytest.raises(RunError, match=r"overwritten\. Choose"):
        train(tiny_request("dcl", birds, run_of("dcl").folder))
    (tmp_path / "model.safetensors").write_text("the user's")
    with pytest.raises(RunError, match="another --out"):
        train(tiny_request("dcl", birds, tmp_path, resume=True))


@pytest.mark.parametrize("changes", [{"lr": 1e30}, {"lr": 1e30, "epochs": 1, "batch_size": 99}])
def test_a_diverging_run_stops_even_in_its_last_step(birds, tmp_path, changes):
    with pytest.raises(RunError, match="--lr"):
        train(tiny_request("baseline", birds, tmp_path, changes=changes))
    assert not (tmp_path / "model.safetensors").exists()
    for path in tmp_path.glob("checkpoint.safetensors"):
        assert all(tensor.isfinite().all() for tensor in load_tensors(path)[0].values())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"changes": {"tile": 2}}, "It has: tiles"),
        ({"changes": {"epochs": 0}}, "epochs"),
        ({"changes": {"zoom": [1.2, 0.7]}}, "zoom"),
        ({"changes": {"lr_steps": [60, 120]}}, "lr_steps"),
        ({"size": 200}, "multiple of 32"),
        ({"size": 0}, "size"),
        ({"accumulate": 5}, "lower --accumulate"),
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


def test_metrics_reach_a_spreadsheet_and_tensorboard(run_of):
    run = run_of("dcl")
    history = json.loads(run.history_file.read_text())
    with (run.folder / "metrics.csv").open(encoding="utf-8-sig") as file:
        rows = [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(file)]
    assert rows == [{"epoch": epoch} | row for epoch, row in enumerate(history, 1)]
    board = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert {event.step: event.value for event in board.Scalars("loss")} == pytest.approx(
        {1: history[0]["loss"], 2: history[1]["loss"]}
    )


@pytest.mark.parametrize("backbone", FAMILIES)
def test_earlier_layers_learn_more_slowly_and_frozen_ones_not_at_all(backbone):
    model = build("baseline", backbone, lr=1, head_lr_factor=3, first_lr_factor=0.01, frozen=0.3)
    groups = create_optimizer(model.phases()[0], model.config.recipe).param_groups
    rates = {weight: group["lr"] for group in groups for weight in group["params"]}
    in_order = [rates.get(weight, 0) for weight in model.backbone.parameters()]
    assert in_order == sorted(in_order)
    assert in_order[0] == 0
    assert 0.01 < min(filter(None, in_order)) < in_order[-1] <= 1
    assert rates[model.head.weight] == 3


@pytest.mark.parametrize("method", METHODS)
def test_a_new_run_starts_at_the_accuracy_of_an_earlier_ones_backbone(
    method, learned_run, birds, tmp_path
):
    """With a class more than that run had, another seed, and no learning to speak of."""
    data = shutil.copytree(birds, tmp_path / "data")
    for number, pixels in enumerate(probe_images(8, 64, 64)):
        (data / "train/A new class").mkdir(exist_ok=True)
        (data / f"train/A new class/{number}.png").write_bytes(encoded(pixels))
    draw_birds(tmp_path / "more", train=16, test=0, classes=3)
    shutil.copytree(tmp_path / "more/train", data / "train", dirs_exist_ok=True)
    changes = {"epochs": 1, "lr": 1e-9, "batch_size": 32}
    fields = {"backbone": None, "size": None, "weights": None, "seed": 1, "changes": changes}
    run = train(tiny_request(method, data, tmp_path / "run", init=learned_run.folder, **fields))
    assert run.config.labels == ("A new class", *learned_run.config.labels)
    assert run.config.size == learned_run.config.size
    scores = json.loads(run.history_file.read_text())[-1]
    assert max(score for name, score in scores.items() if name.startswith("val_")) > 75
    spent = {photo.digest for photo in learned_run.photos().split("train")}
    assert not spent & {photo.digest for photo in run.photos().split("val")}
    assert spent < run.photos().trained_on()


@pytest.mark.parametrize(("balance", "expected"), [(False, 0.1), (True, 0.5)])
def test_balance_gives_a_rare_class_even_odds_where_photos_show_no_difference(balance, expected):
    model = build("baseline", classes=2, balance=balance, label_smoothing=0)
    labels = torch.tensor([0] * 9 + [1])
    model.note_sampling(labels)
    logits = torch.zeros(2, requires_grad=True)
    for _ in range(200):
        loss = model.cross_entropy(logits.expand(10, 2), labels)
        logits = logits - 2 * torch.autograd.grad(loss, logits)[0]
    assert logits.softmax(0)[1].item() == pytest.approx(expected, abs=0.01)


def test_running_out_of_gpu_memory_names_the_flag_that_helps(birds, tmp_path, monkeypatch):
    """The error is a stand-in: no GPU is needed."""
    losses = Baseline.losses

    def small_card(model, batch):
        if len(batch.labels) > 4:
            raise torch.OutOfMemoryError
        return losses(model, batch)

    monkeypatch.setattr(Baseline, "losses", small_card)
    request = tiny_request("baseline", birds, tmp_path, size=32)
    with pytest.raises(RunError, match="--resume --accumulate 2"):
        train(request)
    assert train(replace(request, resume=True, accumulate=2)).weights_file.is_file()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("backbone", FAMILIES[1:])
def test_each_method_trains_only_the_later_half_of_a_pretrained_convnext_or_vit(
    method, backbone, birds, tmp_path
):
    save_tensors(tmp_path / "start.safetensors", create_backbone(backbone, 64).network.state_dict())
    fields = {"backbone": backbone, "size": 64, "weights": str(tmp_path / "start.safetensors")}
    run = train(tiny_request(method, birds, tmp_path / "run", changes={"epochs": 1}, **fields))
    assert (run.config.recipe.warm_start, run.config.recipe.frozen) == (True, 0.5)
    before, after = load_tensors(tmp_path / "start.safetensors")[0], run.load_model().backbone
    moved = [not torch.equal(w, before[name]) for name, w in after.network.named_parameters()]
    assert (moved[0], moved[-1]) == (False, True)


def test_the_defaults_suit_the_machine_and_yield_to_what_is_given():
    assert auto_backbone(None, on_gpu=False) == ("vit_small_patch14_dinov2.lvd142m", 224)
    assert auto_backbone(256, on_gpu=True) == ("convnext_tiny.fb_in22k", 256)
    recipe = build("dcl").config.recipe
    epochs = {
        (photos, on_gpu): auto_lengths(recipe, (), photos, True, on_gpu).epochs
        for photos in (810, 20_000)
        for on_gpu in (False, True)
    }
    assert [*epochs.values()] == [4, 30, 1, 30]
    assert auto_lengths(recipe, (), 810, True, False).warm_start
    assert auto_lengths(recipe, ("epochs",), 810, True, False).epochs == 30


def test_a_run_from_an_earlier_one_keeps_its_framing_and_resumes(birds, tmp_path):
    first = tiny_request("baseline", birds, tmp_path / "1", size=32, changes={"resize": "pad"})
    request = tiny_request(
        "baseline", birds, tmp_path / "2", size=32, weights=None, recipe="paper", resume=True
    )
    request = replace(request, init=train(first).folder)
    assert train(request).config == train(request).config
    assert Run.open(tmp_path / "2").config.preprocessing.resize == "pad"
