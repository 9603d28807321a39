import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import fgvc
from fgvc.runtimes.base import RuntimeOptions
from fgvc.runtimes.selection import unavailable
from fgvc_bench.drawn import draw_birds
from fgvc_export import exporting
from fgvc_export.checks.statistics import paired_difference
from fgvc_export.cli import export_command
from fgvc_export.exporting import Formats, export
from fgvc_train.data import PhotoSet
from fgvc_train.errors import DataError
from fgvc_train.run import Run
from tests.support import held_out_of, validation_top1


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def swap_two_classes(graph):
    (head,) = (tensor for tensor in graph.initializer if tensor.name.endswith("head.weight"))
    head.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(head)[[1, 0, 2]], head.name))


def overflow(graph):
    tensor = next(
        tensor for tensor in graph.initializer if len(tensor.dims) == 1 and tensor.dims[0] > 8
    )
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) + np.inf, tensor.name))


@pytest.mark.parametrize(
    ("file", "fault"), [("model.onnx", swap_two_classes), ("model.fp16.onnx", overflow)]
)
def test_a_planted_broken_graph_is_refused_and_the_old_bundle_stays(
    run_of, bundle_of, tmp_path, monkeypatch, file, fault
):
    write_onnx = exporting.write_onnx

    def write_broken(program, inputs, outputs, path):
        write_onnx(program, inputs, outputs, path)
        if path.name == file:
            model = onnx.load(path)
            fault(model.graph)
            onnx.save(model, path)

    shutil.copytree(bundle_of("dcl").folder, tmp_path / "dcl")
    (tmp_path / "dcl" / file).unlink()
    monkeypatch.setattr(exporting, "write_onnx", write_broken)
    before = contents(tmp_path)
    with pytest.raises(fgvc.VerificationError, match="disagrees"):
        export(run_of("dcl"), tmp_path / "dcl", Formats(fp16=True))
    assert contents(tmp_path) == before


def test_the_manifest_records_what_was_dropped_and_checked(run_of, bundle_of):
    manifest = bundle_of("dcl").manifest
    width = manifest.graphs["model"].outputs["embedding"][0]
    assert {part.name: part.weights for part in manifest.dropped} == {
        "region confusion": 0,
        "adversarial head": 2 * width,
        "alignment head": 2 * width + 2,
    }
    records = [record for record in manifest.verifications if record.runtime != "openvino"]
    assert [record.variant for record in records] == ["fp32", "fp16"]
    for record in records:
        assert record.photos == len(run_of("dcl").photos().split("val"))
        assert record.emulated == (record.variant == "fp16" and record.device == "cpu")
        assert record.max_logit_error < (1e-4 if record.variant == "fp32" else 0.05)
    assert manifest.verifications[0].accuracy == pytest.approx(validation_top1(run_of("dcl")))


def test_neither_another_model_nor_other_files_are_overwritten(run_of, bundle_of):
    with pytest.raises(fgvc.BundleError, match="another model"):
        export(run_of("baseline"), bundle_of("dcl").folder, Formats())
    with pytest.raises(fgvc.BundleError, match="is no bundle"):
        export(run_of("dcl"), run_of("dcl").folder, Formats())


def test_moved_photos_are_found_through_data(run_of, birds, tmp_path):
    run = Run.open(shutil.copytree(run_of("dcl").folder, tmp_path / "run"))
    listing = run.folder / "photos.json"
    listing.write_text(listing.read_text().replace(str(birds), str(tmp_path / "gone")))
    with pytest.raises(DataError, match="--data"):
        held_out_of(run, None)
    original = held_out_of(run_of("dcl"), None)
    np.testing.assert_array_equal(held_out_of(run, birds).pixels, original.pixels)


def test_other_photos_exclude_those_trained_on_and_need_known_classes(run_of, birds, tmp_path):
    assert len(held_out_of(run_of("dcl"), birds / "train").labels) == 9
    draw_birds(tmp_path, train=1, test=0, classes=4)
    with pytest.raises(DataError, match="does not know: Red-capped spotwing"):
        held_out_of(run_of("dcl"), tmp_path)


def test_tensorrt_builds_an_engine_or_names_what_is_missing(run_of, tmp_path):
    out, formats = tmp_path / "dcl", Formats(fp16=True, tensorrt=True)
    if reason := unavailable("tensorrt", RuntimeOptions()):
        with pytest.raises(fgvc.RuntimeUnavailableError) as caught:
            export(run_of("dcl"), out, formats)
        assert str(caught.value) == reason
        assert not out.exists()
    else:
        assert "tensorrt" in {
            r.runtime for r in export(run_of("dcl"), out, formats).manifest.verifications
        }
        assert len(list(out.glob("engines/model.fp16-*.engine"))) == 1


def test_with_no_run_the_command_says_how_to_train_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fgvc.FgvcError, match=r"There is no run in runs/dcl.*fgvc-train"):
        export_command("dcl", fp16=True)


def test_the_paired_interval_covers_the_true_difference():
    random, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        outcome = random.choice(
            4, size=100, p=[0.7, 0.08, 0.03, 0.19]
        )  # both, gained, lost, neither
        change = paired_difference(outcome <= 1, outcome % 2 == 0)
        covered += change.low <= 5 <= change.high
    assert 930 <= covered <= 980
    same = paired_difference(np.ones(10, bool), np.ones(10, bool))
    assert same.points == 0
    assert same.high == -same.low > 10


def test_a_run_without_photos_is_checked_on_generated_images(run_of, birds, tmp_path):
    run = Run.create(tmp_path / "run", run_of("dcl").config, PhotoSet(root=tmp_path, photos=()))
    shutil.copy(run_of("dcl").weights_file, run.folder)
    with pytest.raises(DataError, match="--data"):
        export(run, tmp_path / "out", Formats(int8=True))
    record = export(run, tmp_path / "out", Formats()).manifest.verifications[0]
    assert (record.generated, record.accuracy, record.top1_disagreements) == (True, None, 0)
    assert len(held_out_of(run, birds).labels) == 36
