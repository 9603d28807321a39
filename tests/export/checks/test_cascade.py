import json
import shutil
from dataclasses import replace

import httpx
import numpy as np
import pytest
import torch

import fgvc
from fgvc.answers import StageResult
from fgvc.cascade import lead, shrink
from fgvc.images import decode
from fgvc_bench.drawn import draw_birds
from fgvc_bench.harness.serving import running_server
from fgvc_export.exporting import Formats, export
from fgvc_train.errors import RunError
from fgvc_train.first_stage import load_first_stage
from fgvc_train.first_stage.student import FirstStage
from fgvc_train.methods import METHODS
from fgvc_train.training import train
from tests.support import FAMILIES, SIZE, batch_for, build, photos_in, tiny_request


def margins(logits):
    return np.diff(np.sort(logits)[..., -2:])[..., 0]


def test_an_overflow_an_unknown_photo_and_a_far_subject_are_never_answered_early():
    def first(logits, zoomed=False, familiarity=1):
        return StageResult(
            "small", {"logits": np.array(logits)}, None, zoomed, 1, familiarity, "fp32"
        )

    assert lead(first([3, 0, 1])) == 2
    assert lead(first([np.inf, 0, 0])) == lead(first([np.nan, 9, 0])) == -np.inf
    assert lead(first([3, 0, 1], familiarity=-1)) == lead(first([3, 0, 1], zoomed=True)) == -np.inf


@pytest.mark.parametrize(
    ("method", "backbone"), [(m, FAMILIES[0]) for m in METHODS] + [("dcl", f) for f in FAMILIES[1:]]
)
def test_any_model_teaches_a_first_stage_and_is_left_unchanged(method, backbone):
    teacher = build(method, backbone).eval().requires_grad_(False)
    before = {name: tensor.clone() for name, tensor in teacher.state_dict().items()}
    small = FirstStage(teacher).train().requires_grad_(True)
    small.losses(batch_for(teacher, [0, 1, 2, 3]))["loss"].backward()
    assert small.backbone.size == SIZE // 2
    assert small.head.weight.grad.abs().sum() > 0
    assert next(small.backbone.parameters()).grad is not None
    assert not {*small.parameters()} & {*teacher.parameters()}
    torch.testing.assert_close(teacher.state_dict(), before, atol=0, rtol=0)


@pytest.fixture(scope="module")
def cascade(run_of, birds, tmp_path_factory):
    """RA-CNN's, added to a finished run. Its threshold is moved to where it splits the photos."""
    folder = tmp_path_factory.mktemp("cascade")
    shutil.copytree(run_of("racnn").folder, folder / "run")
    request = tiny_request("racnn", birds, folder / "run", changes={"first_stage_epochs": 1})
    run = train(replace(request, resume=True, cascade=True))
    assert len(json.loads((folder / "run/small" / run.history_file.name).read_text())) == 1
    with pytest.raises(RunError, match="first_stage_epochs was 1"):
        train(replace(request, resume=True, changes={"first_stage_epochs": 3}))
    assert run.weights_file.read_bytes() == run_of("racnn").weights_file.read_bytes()
    bundle = export(run, folder / "racnn", Formats(int8=True, cascade=True, max_drop=100))
    photos, frame = photos_in(birds / "test"), bundle.manifest.preprocessing.frame
    small = fgvc.load(bundle.folder, runtime="cpu", variant="fp32").runtimes["small"]
    logits = small.run([shrink(decode(p, frame).pixels, SIZE // 2) for p in photos])["logits"]
    threshold = float(np.sort(margins(logits))[3:5].mean())
    manifest = json.loads((bundle.folder / "manifest.json").read_text())
    manifest["cascade_threshold"] = threshold
    for calibration in manifest["calibrations"]:  # The margin alone decides.
        calibration["familiarity"]["threshold"] = -1e9
    (bundle.folder / "manifest.json").write_text(json.dumps(manifest))
    return run, bundle, photos, logits, threshold


def test_sure_photos_get_the_first_stages_answer_and_the_rest_the_full_models(cascade):
    _, bundle, photos, logits, threshold = cascade
    routed = fgvc.load(bundle.folder, runtime="cpu", variant="fp32").classify(photos)
    full = fgvc.load(bundle.folder, runtime="cpu", variant="fp32", cascade=False).classify(photos)
    assert {answer.stage for answer in routed} == {"small", "full"}
    assert {answer.stage for answer in full} == {"full"}
    for answer, exact, row in zip(routed, full, logits, strict=True):
        if margins(row) > threshold:
            assert (answer.stage, answer.regions) == ("small", [])
            scaled = torch.tensor(row) / bundle.manifest.calibration("small", "fp32").temperature
            assert answer.probability == pytest.approx(scaled.softmax(0).max().item(), abs=1e-5)
        else:
            assert (answer.stage, answer.regions) == ("full", exact.regions)
            assert answer.probability == pytest.approx(exact.probability, abs=1e-5)


@pytest.mark.parametrize("flags", [(), ("--workers", 2), ("--no-cascade",)], ids=str)
def test_the_server_routes_as_python_does(cascade, flags):
    _, bundle, photos, _, _ = cascade
    on = "--no-cascade" not in flags
    expected = fgvc.load(bundle.folder, runtime="cpu", variant="fp32", cascade=on).classify(photos)
    with (
        running_server(bundle.folder, "--runtime", "cpu", "--variant", "fp32", *flags) as server,
        httpx.Client(base_url=server.url, trust_env=False) as client,
    ):
        files = [("file", photo.read_bytes()) for photo in photos]
        results = client.post("/classify/batch", files=files).json()["results"]
        (card,) = client.get("/models").json()["models"]
        tensor = {"name": "image", "datatype": "UINT8", "shape": [1, SIZE, SIZE, 3]}
        request = {"inputs": [tensor | {"data": [0] * SIZE * SIZE * 3}]}
        inferred = client.post("/v2/models/racnn/infer", json=request).json()
    assert inferred["parameters"] == {"variant": "fp32"}
    assert (card["cascade_threshold"] is not None) == on
    for result, answer in zip(results, expected, strict=True):
        assert (result["stage"], result["variant"]) == (answer.stage, "fp32")
        assert result["predictions"][0]["probability"] == pytest.approx(answer.probability, 1e-4)


def test_the_manifest_records_the_cascade_in_each_variant(cascade):
    run, bundle, *_ = cascade
    records = [
        r for r in bundle.manifest.verifications if (r.graph, r.runtime) == ("cascade", "cpu")
    ]
    assert [(r.variant, r.photos, r.views) for r in records] == [("fp32", 9, 6), ("int8", 9, 6)]
    # The budget allows any answer, so only views that the first stage does not know go on.
    assert all(0 < record.sent_on < 0.5 for record in records)
    runtimes = fgvc.load(bundle.folder, runtime="cpu").runtimes
    assert [runtime.file.precision for runtime in runtimes.values()] == ["int8", "int8"]
    assert {"small.onnx", "small.int8.onnx"} < set(bundle.manifest.files)
    assert load_first_stage(run, run.load_model()).backbone.size == SIZE // 2


def test_a_first_stage_that_knows_nothing_is_refused(learned_run, tmp_path, monkeypatch):
    def ignorant(_, teacher):
        # Not a random head: on this trained backbone, one in twelve tells some classes apart.
        small = FirstStage(teacher).eval().requires_grad_(False)
        small.head.load_state_dict({k: v.roll(1, 0) for k, v in teacher.head.state_dict().items()})
        return small

    monkeypatch.setattr("fgvc_export.exporting.load_first_stage", ignorant)
    with pytest.raises(fgvc.VerificationError, match="saves nothing"):
        export(learned_run, tmp_path / "out", Formats(cascade=True))
    assert not list(tmp_path.iterdir())


def test_a_run_without_a_first_stage_says_how_to_add_one(run_of, tmp_path):
    with pytest.raises(RunError, match="--resume --cascade"):
        export(run_of("dcl"), tmp_path / "out", Formats(cascade=True))


@pytest.mark.slow
def test_int8_and_a_cascade_succeed_at_the_default_budget_and_keep_it(tmp_path):
    draw_birds(tmp_path / "birds", train=120, test=100, classes=3)
    changes = {"epochs": 12, "lr": 3e-3, "head_lr_factor": 1, "val_fraction": 0.4}
    run = train(
        tiny_request(
            "baseline", tmp_path / "birds", tmp_path / "run", changes=changes, cascade=True
        )
    )
    folder = export(run, tmp_path / "out", Formats(int8=True, cascade=True)).folder
    photos = photos_in(tmp_path / "birds/test")
    fast = fgvc.load(folder).classify(photos)
    exact = fgvc.load(folder, variant="fp32", cascade=False).classify(photos)
    right, before = (
        np.mean([a.label == p.parent.name for a, p in zip(answers, photos, strict=True)])
        for answers in (fast, exact)
    )
    assert before > 0.9
    assert right >= before - 0.01
    assert np.mean([(a.stage, a.variant) == ("small", "int8") for a in fast]) > 0.5
