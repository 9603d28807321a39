import json
import shutil
from dataclasses import replace

import pytest
import torch

from fgvc.bundle.probes import probe_images
from fgvc_bench.drawn import draw_birds
from fgvc_train.backbones import create_backbone
from fgvc_train.data.feed import Feed
from fgvc_train.engine.device import choose_device
from fgvc_train.engine.evaluation import accuracies
from fgvc_train.errors import RunError
from fgvc_train.methods import METHODS
from fgvc_train.methods.baseline import Baseline
from fgvc_train.run import Run
from fgvc_train.run.tensors import load_tensors, save_tensors
from fgvc_train.training import train
from tests.support import FAMILIES, command, encoded, tiny_request, validation_top1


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


@pytest.mark.parametrize("changes", [{"lr": 1e30}, {"lr": 1e30, "epochs": 1, "batch_size": 99}])
def test_a_diverging_run_stops_even_in_its_last_step(birds, tmp_path, changes):
    with pytest.raises(RunError, match="--lr"):
        train(tiny_request("baseline", birds, tmp_path, changes=changes))
    assert not (tmp_path / "model.safetensors").exists()
    for path in tmp_path.glob("checkpoint.safetensors"):
        assert all(tensor.isfinite().all() for tensor in load_tensors(path)[0].values())


def test_an_error_reaches_the_user_as_a_message(tmp_path):
    result = command("train", "--method", "dlc", "--data", tmp_path)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: There is no method 'dlc'")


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
    already_trained = {photo.digest for photo in learned_run.photos().split("train")}
    assert not already_trained & {photo.digest for photo in run.photos().split("val")}
    assert already_trained < run.photos().trained_on()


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


def test_a_run_from_an_earlier_one_keeps_its_framing_and_resumes(birds, tmp_path):
    first = tiny_request("baseline", birds, tmp_path / "1", size=32, changes={"resize": "pad"})
    request = tiny_request(
        "baseline", birds, tmp_path / "2", size=32, weights=None, recipe="paper", resume=True
    )
    request = replace(request, init=train(first).folder)
    assert train(request).config == train(request).config
    assert Run.open(tmp_path / "2").config.preprocessing.resize == "pad"
