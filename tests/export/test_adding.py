"""Exporting into a bundle that is already there, and what its version stands for."""

import shutil
import stat
from dataclasses import replace

import pytest

import fgvc
from fgvc.bundle import Bundle
from fgvc_bench.drawn import draw_birds
from fgvc_export.checks.calibration import calibrated
from fgvc_export.exporting import Formats, export
from fgvc_train.errors import DataError
from fgvc_train.run import Run
from fgvc_train.training import train
from tests.support import held_out_of, photos_in, tiny_request

INT8 = Formats(int8=True, max_drop=100)


def states(folder):
    """A file that is written again gets another inode, even with the same content."""
    return {
        path.name: (path.read_bytes(), path.stat().st_mode, path.stat().st_ino)
        for path in folder.iterdir()
        if path.name != "manifest.json"
    }


def without_photos(run, folder):
    photos = run.photos().model_copy(update={"root": folder / "gone"})
    copy = Run.create(folder / "run", run.config, photos)
    shutil.copy(run.weights_file, copy.weights_file)
    return copy


@pytest.fixture(scope="module")
def others(made_once):
    def make(path):
        draw_birds(path, train=24, test=0, classes=3)
        for photo in photos_in(path):
            if int(photo.stem) < 20:
                photo.unlink()

    return made_once("others", make)


@pytest.fixture
def bundle(learned_run, others, made_once, tmp_path):
    """Calibrated on other photos than the run's own."""
    source = made_once("models/others", lambda path: export(learned_run, path, Formats(), others))
    return Bundle.open(shutil.copytree(source, tmp_path / "bundle"))


@pytest.mark.slow
def test_adding_only_adds(learned_run, bundle, birds, others, tmp_path):
    out, run = bundle.folder, without_photos(learned_run, tmp_path)
    (out / "trained_on.txt").unlink()
    (out / "notes.txt").write_text("mine")
    for path in out.iterdir():
        path.chmod(0o640)
    before, answers = states(out), fgvc.load(out, variant="fp32").classify(photos_in(birds))

    export(run, out, Formats(torch=True))
    assert states(out).keys() - before.keys() == {"model.fp16.onnx"}
    (out / "model.fp16.onnx").unlink()
    manifest = export(run, out, INT8, others).manifest
    assert states(out).keys() - before.keys() == {"model.int8.onnx"}
    assert before.items() <= states(out).items()
    assert stat.S_IMODE((out / "manifest.json").stat().st_mode) == 0o640
    assert set(bundle.manifest.verifications) < set(manifest.verifications)
    assert ("torch", "fp16") in {(r.runtime, r.variant) for r in manifest.verifications}
    assert fgvc.load(out, variant="fp32").classify(photos_in(birds)) == answers
    assert fgvc.load(out).classify(photos_in(birds)[0]).variant == "int8"


def test_a_variant_that_needs_the_calibration_photos_asks_for_them(learned_run, bundle):
    with pytest.raises(DataError, match=r"was calibrated on.*--data"):
        export(learned_run, bundle.folder, INT8)


@pytest.mark.slow
@pytest.mark.parametrize("own_means", [False, True])
def test_int8_is_calibrated_alike_whether_it_comes_first_or_later(
    learned_run, others, tmp_path, own_means
):
    run = without_photos(learned_run, tmp_path) if own_means else learned_run
    export(run, tmp_path / "later", Formats(), others)
    first, later = (export(run, tmp_path / n, INT8, others).manifest for n in ("first", "later"))
    assert (first.version, first.calibrations) == (later.version, later.calibrations)


@pytest.mark.slow
def test_a_cascade_is_added_beside_the_main_graphs_files(run_of, bundle_of, birds, tmp_path):
    folder = shutil.copytree(run_of("dcl").folder, tmp_path / "run")
    request = tiny_request("dcl", birds, folder, changes={"first_stage_epochs": 1})
    run = train(replace(request, resume=True, cascade=True))
    before = states(out := shutil.copytree(bundle_of("dcl").folder, tmp_path / "dcl"))
    manifest = export(run, out, Formats(cascade=True, max_drop=100)).manifest
    assert before.items() < states(out).items()
    assert manifest.version == bundle_of("dcl").manifest.version
    answers = fgvc.load(out).classify(photos_in(birds))
    assert {answer.unknown for answer in answers if answer.stage == "small"} == {False}
    before = states(out)
    export(run, out, Formats(int8=True))
    assert before.items() < states(out).items()
    assert {r.file.precision for r in fgvc.load(out).runtimes.values()} == {"int8"}


@pytest.mark.slow
def test_damaged_and_missing_files_are_written_again(learned_run, bundle, others):
    (bundle.folder / "model.onnx").write_text("damaged")
    (bundle.folder / "class_means.npz").unlink()
    export(learned_run, bundle.folder, Formats(), others)
    assert (
        fgvc.load(bundle.folder).classify(photos_in(others)[0]).version == bundle.manifest.version
    )


def test_other_photos_or_labels_calibrate_anew(learned_run, bundle, birds, others, tmp_path):
    relabelled = shutil.copytree(others, tmp_path / "relabelled")
    first, *_, last = photos_in(relabelled)
    first.rename(last.with_name("moved.jpg"))
    manifests = [bundle.manifest]
    manifests += (
        export(learned_run, bundle.folder, Formats(), d).manifest for d in (relabelled, birds)
    )
    assert manifests[0].calibrated_on == manifests[1].calibrated_on
    assert len({m.version for m in manifests}) == len({m.calibrations for m in manifests}) == 3


def test_the_version_follows_the_photos_of_the_class_means(learned_run, bundle, others):
    held_out, own = held_out_of(learned_run, others), learned_run.photos()
    sets = own, own.holding(own.split("train")[::2]), own.holding([])
    versions = [calibrated(bundle, held_out, learnt).version for learnt in sets]
    assert versions[0] == bundle.manifest.version
    assert len(set(versions)) == 3


def test_the_same_weights_under_other_labels_are_another_model(learned_run, bundle):
    config = learned_run.config.model_copy(update={"labels": learned_run.config.labels[::-1]})
    with pytest.raises(fgvc.BundleError, match="another model"):
        export(Run(learned_run.folder, config), bundle.folder, Formats())


@pytest.mark.slow
def test_a_users_file_under_a_variants_name_is_not_replaced(learned_run, bundle):
    (bundle.folder / "model.fp16.onnx").write_text("mine")
    before = states(bundle.folder)
    with pytest.raises(fgvc.BundleError, match="not part of the bundle"):
        export(learned_run, bundle.folder, Formats(fp16=True))
    assert states(bundle.folder) == before
