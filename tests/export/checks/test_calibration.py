import shutil

import numpy as np
import pytest
from scipy.special import softmax

import fgvc
from fgvc.bundle.calibration import Calibrator
from fgvc.bundle.probes import probe_images
from fgvc.images import decode
from fgvc_bench.drawn import draw_birds
from fgvc_export.checks.fitting import (
    class_means,
    class_sums,
    fit_familiarity,
    fit_temperature,
    low_quantile,
)
from fgvc_export.exporting import Formats, export
from fgvc_train.methods import METHODS
from fgvc_train.run import Run
from tests.support import photos_in


@pytest.mark.parametrize("temperature", [0.4, 2.5])
def test_the_fit_finds_the_true_temperature(temperature):
    random = np.random.default_rng(0)
    honest = random.normal(scale=2, size=(3000, 10))
    labels = np.array([random.choice(10, p=chances) for chances in softmax(honest, axis=1)])
    assert fit_temperature(honest * temperature, labels) == pytest.approx(temperature, rel=0.06)


def test_a_few_right_answers_do_not_make_it_certain():
    logits = np.eye(3, dtype=np.float32)[np.arange(15) % 3] * 9
    top = softmax(logits[0] / fit_temperature(logits, logits.argmax(1))).max()
    assert 0.85 < top < 0.95


@pytest.mark.parametrize("count", [10, 19, 90])
def test_the_threshold_flags_a_twentieth_of_new_photos(count):
    samples = np.random.default_rng(0).normal(size=(2000, count + 1))
    flagged = np.mean([new < low_quantile(seen) for new, *seen in samples])
    assert 0.03 < flagged < 0.065


def clusters(random, each):
    labels = np.repeat(np.arange(6), each)
    embeddings = (np.eye(6, 64)[labels] * 8 + random.normal(size=(len(labels), 64))).astype("f")
    return {"logits": embeddings[:, :6], "embedding": embeddings}, labels


def test_five_photos_a_class_serve_as_both_the_means_and_the_threshold():
    """Unless each is left out of its own mean, nearly every new photo is flagged."""
    random, flagged = np.random.default_rng(0), []
    for _ in range(20):
        (held_out, labels), (new, _) = clusters(random, 5), clusters(random, 20)
        sums = class_sums(held_out["embedding"], labels, 6)
        calibrator = Calibrator(1, fit_familiarity(held_out, sums, labels), class_means(sums))
        rows = [dict(zip(new, row, strict=True)) for row in zip(*new.values(), strict=True)]
        flagged += [calibrator.margin(row) < 0 for row in rows]
    assert 0.02 < np.mean(flagged) < 0.08

    sure = {"logits": np.float32([4, 0, 0, 0, 0, 0]), "embedding": -np.ones(64, np.float32)}
    assert calibrator.margin(sure) < 0


def test_a_model_that_has_learnt_knows_its_birds_from_other_images(learned_run, birds, tmp_path):
    """Its training photos are gone, so five others of each class must do."""
    run = Run.open(shutil.copytree(learned_run.folder, tmp_path / "run"))
    listing = run.folder / "photos.json"
    listing.write_text(listing.read_text().replace(str(birds), str(tmp_path / "gone")))
    draw_birds(tmp_path / "drawn", train=70, test=0, classes=3)
    new = [path for path in photos_in(tmp_path / "drawn") if int(path.stem) >= 50]
    for path in new:
        if int(path.stem) >= 65:
            (folder := tmp_path / "five" / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder)
    bundle = export(run, tmp_path / "bundle", Formats(int8=True, max_drop=100), tmp_path / "five")
    others = [np.full((64, 64, 3), level, np.uint8) for level in (0, 255)]
    others.append(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
    for variant in "fp32", "int8":
        classifier = fgvc.load(bundle.folder, runtime="cpu", variant=variant)
        assert np.mean([answer.unknown for answer in classifier.classify(new)]) < 0.25
        assert all(answer.unknown for answer in classifier.classify(others))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_calibrated_explains_and_embeds(method, bundle_of):
    bundle, photo = bundle_of(method), probe_images(1, 200, 160)[0]
    classifier = fgvc.load(bundle.folder, runtime="cpu")
    outputs = classifier.runtime.run(
        [decode(photo, classifier.manifest.preprocessing.frame).pixels]
    )
    answer = classifier.classify(photo, explain=True)
    temperature = bundle.manifest.calibration("model", "fp32").temperature
    assert answer.probability == pytest.approx(softmax(outputs["logits"] / temperature).max())
    assert answer.unknown == (answer.familiarity < 0)
    grid = np.array(answer.heatmap.grid)
    assert (grid.min(), grid.max(), grid.argmax()) == (0, 1, outputs["heatmap"].argmax())
    assert answer.heatmap.box == (30, 10, 170, 150)
    assert "heatmap" not in classifier.classify(photo).model_dump()
    vectors = classifier.embed([photo, photo[::-1].copy()])
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(vectors[0], classifier.embed(photo), atol=1e-4)
    for options in {"runtime": "cpu", "variant": "fp16"}, {"runtime": "torch", "device": "cpu"}:
        other = fgvc.load(bundle.folder, **options).classify(photo, explain=True)
        assert other.unknown == answer.unknown
        assert other.heatmap.box == answer.heatmap.box


def test_an_imported_run_is_calibrated_only_on_photos_that_it_cannot_have_learnt(
    learned_run, birds, tmp_path
):
    config = learned_run.config.model_copy(update={"imported_from": "elsewhere"})
    run = Run.create(tmp_path / "run", config, learned_run.photos().holding([]))
    shutil.copy(learned_run.weights_file, run.weights_file)
    out = tmp_path / "bundle"
    assert not export(run, out, Formats(), birds).manifest.calibrations  # It has train/ and test/.
    with pytest.raises(fgvc.FgvcError, match=r"--int8.*probably trained on"):
        export(run, out, Formats(int8=True, max_drop=100), birds)

    shutil.copytree(
        birds / "test",
        some := tmp_path / "some",
        ignore=lambda _, names: {"Red-capped barwing"} & {*names},
    )
    manifest = export(run, out, Formats(), some).manifest
    assert manifest.calibrations
    assert not manifest.detects_unknown
    with pytest.raises(fgvc.FgvcError, match="would lose its calibration"):
        export(run, out, Formats(), birds)
