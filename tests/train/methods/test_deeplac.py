"""Deep LAC as a whole: its phases, its runs and its bundle."""

import shutil

import numpy as np
import onnx
import pytest
import torch

import fgvc
from fgvc.bundle.agreement import require_agreement
from fgvc.bundle.probes import probe_images
from fgvc_train.engine.loop import Trainer
from fgvc_train.errors import SettingsError
from fgvc_train.methods.deeplac import DeepLac
from fgvc_train.training import train
from tests.support import FAMILIES, SIZE, batch_for, build, disturb, images_for, tiny_request


def with_targets(model, count):
    """Ready for any phase's losses."""
    model.targets.rows = torch.tensor([[20.0, 20, 60, 70], [30, 40, 110, 100]]).repeat(count, 1, 1)
    for table in model.search.templates if model.search else []:
        table.rows = torch.rand(4, 256)
    return model


def learning(model):
    return {
        name.split(".")[0]
        for name, weight in model.named_parameters()
        if weight.grad is not None and weight.grad.any()
    }


@pytest.mark.parametrize("backbone", FAMILIES)
def test_each_phase_reaches_its_own_weights_under_autocast(backbone):
    model = with_targets(disturb(build("deeplac", backbone)), 2)
    expected = [{"backbone", "heads"}, {"localiser"}, {"localiser", "readers", "heads"}]
    for phase, names in zip(model.phases(), expected, strict=True):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = phase.losses(batch_for(model, [0, 1]))["loss"]
        loss.backward()
        assert loss.isfinite()
        assert learning(model) == names
        trained = {weight for module in phase.modules for weight in module.parameters()}
        assert {weight for weight in model.parameters() if weight.grad is not None} <= trained


@pytest.mark.parametrize("align", [True, False])
def test_the_classification_loss_reaches_the_localiser_only_through_the_valve(align):
    model = with_targets(disturb(build("deeplac", align=align, stay_bonus=0)), 3)
    model.part_losses(batch_for(model, [0, 1, 2]))["classification"].backward()
    assert ("localiser" in learning(model)) == align


@torch.no_grad()
def test_alignment_off_ships_no_search_and_gives_the_unaligned_result():
    aligned = with_targets(disturb(build("deeplac", stay_bonus=0)), 1)
    plain = build("deeplac", align=False).eval()
    plain.load_state_dict(aligned.state_dict(), strict=False)
    images = images_for(aligned, 3)
    expected, actual = aligned(images), plain.deploy()(images)
    assert not torch.allclose(expected["logits"], expected["unaligned_logits"])
    torch.testing.assert_close(actual["logits"], expected["unaligned_logits"])
    assert not actual["poses"][..., 3].any()


def test_regions_are_the_data_sets_parts_unless_activations_are_asked_for():
    def with_parts(**settings):
        model = build("deeplac", **settings)
        config = model.config.model_copy(update={"parts": ("whole", "fin", "eye")})
        return DeepLac(config, model.backbone).eval()

    assert with_parts(parts="activations").regions == ("object", "detail")
    model = with_parts()
    outputs = model(images_for(model, 1))
    assert model.regions == ("whole", "fin", "eye")
    assert outputs["boxes"].shape == (1, 3, 4)
    branches = {name.removesuffix("_logits") for name in outputs if name.endswith("_logits")}
    assert branches == {"whole", "whole_part", "fin", "eye", "unaligned"}


@pytest.mark.parametrize(("backbone", "size"), [("test_resnet", 127), ("test_vit", 112)])
def test_a_size_that_cannot_be_halved_is_refused(backbone, size):
    with pytest.raises(SettingsError, match="Use --size 128"):
        build("deeplac", backbone, size)


def test_a_run_on_the_users_boxes_resumes_to_the_same_model(birds, tmp_path, monkeypatch):
    data = shutil.copytree(birds, tmp_path / "data")
    photos = sorted(path.relative_to(data) for path in data.glob("train/*/*.jpg"))
    rows = [f"{path},Cap,{120 + n},60,200,120\n" for n, path in enumerate(photos[2:])]
    (data / "parts.csv").write_text("path,part,x1,y1,x2,y2\n" + "".join(rows))

    def request(name):
        # The last epoch begins inside the last phase, whose preparation is not repeated.
        changes = {"epochs": 2, "parts_share": 200}
        return tiny_request("deeplac", data, tmp_path / name, resume=True, changes=changes)

    def interrupt(*_):
        raise KeyboardInterrupt

    unbroken = train(request("unbroken")).load_model()
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_log_epoch", interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(request("resumed"))
    resumed = train(request("resumed")).load_model()

    assert resumed.regions == ("cap",)
    assert resumed.targets.rows.shape == (27, 1, 4)
    assert resumed.search.templates[0].rows.std() > 0.1
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), equal_nan=True)


def test_the_bundle_names_its_regions_and_ships_no_box_of_a_training_photo(run_of, bundle_of):
    model, bundle = run_of("deeplac").load_model(), bundle_of("deeplac")
    answer = fgvc.load(bundle.folder, runtime="cpu").classify(probe_images(1, 200, 150)[0])
    assert [region.name for region in answer.regions] == ["object", "detail"]
    assert all(record.agreeing_poses > 0.9 for record in bundle.manifest.verifications)
    boxes = model.targets.rows[0].numpy().tobytes()
    assert not any(boxes in path.read_bytes() for path in bundle.folder.glob("model.*"))


def test_the_graph_is_straight_and_its_search_is_the_same_in_fp16(bundle_of):
    folder = bundle_of("deeplac").folder
    operators = {node.op_type for node in onnx.load(folder / "model.onnx").graph.node}
    assert {"GridSample", "ArgMax"} <= operators
    assert not operators & {"TopK", "OneHot", "If", "Loop", "NonZero", "ScatterND", "Range"}

    flat = np.full((2, SIZE, SIZE, 3), 255, np.uint8) * np.uint8([0, 1]).reshape(2, 1, 1, 1)
    pixels = np.concatenate([flat, probe_images(3, SIZE, SIZE)])
    fp32, fp16 = (
        fgvc.load(folder, runtime="cpu", variant=variant).runtime.run(pixels)
        for variant in ("fp32", "fp16")
    )
    require_agreement(fp32, fp16, "fp16", "{}", choices={"poses": "pose_margin"})
    np.testing.assert_allclose(fp16["poses"], fp32["poses"], atol=1e-6)
