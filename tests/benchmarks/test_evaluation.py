import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

import fgvc
from fgvc_bench.evaluation.cli import eval_command
from fgvc_bench.evaluation.outcomes import Outcome
from fgvc_bench.evaluation.scores import Accuracy, confusions, overall
from fgvc_train.data import Photo
from fgvc_train.errors import DataError
from tests.support import photos_in, relabelled


def outcome(label, answer, rank=2):
    return Outcome(Photo(path="", label=label), answer, 0.5, 1 if label == answer else rank, "full")


@pytest.mark.parametrize(("right", "photos"), [(0, 3), (7, 10), (819, 819)])
def test_the_interval_is_wilsons(right, photos):
    low, high = binomtest(right, photos).proportion_ci(method="wilson")
    found = Accuracy.of(right / photos, photos)
    assert (found.low, found.high) == pytest.approx((100 * low, 100 * high), abs=0.01)


def test_scores_and_confusions():
    outcomes = [outcome("a", "a")] * 6 + [outcome("a", "b"), outcome("a", "c", None)]
    outcomes += [outcome("b", "a"), outcome("b", "b")]
    percents = {name: score.percent for name, score in overall(outcomes).items()}
    assert percents == pytest.approx({"top1": 70, "top5": 90, "mean_per_class": 62.5})
    assert [(pair.labels, len(pair.mistakes)) for pair in confusions(outcomes)] == [
        (("a", "b"), 2),
        (("a", "c"), 1),
    ]


def test_the_mean_per_class_interval_covers_the_truth_for_uneven_classes():
    random, truths = np.random.default_rng(0), {2: 0.4, 3: 0.6, 5: 0.7, 60: 0.95}
    covered = 0
    for _ in range(200):
        outcomes = [
            outcome(str(size), str(size) if right else "other")
            for size, truth in truths.items()
            for right in random.random(size) < truth
        ]
        found = overall(outcomes)["mean_per_class"]
        covered += found.low <= 100 * np.mean([*truths.values()]) <= found.high
    assert covered >= 186


def test_the_command_scores_the_served_answers_and_keeps_users_text_inert(
    bundle_of, birds, tmp_path, monkeypatch, capsys
):
    labels = ["=1+1", "<script>x", "雀"]
    bundle = relabelled(bundle_of("dcl"), tmp_path / "dcl", labels)
    names = dict(zip(bundle_of("dcl").manifest.labels, labels, strict=True))
    for old, new in names.items():
        shutil.copytree(birds / "test" / old, tmp_path / "data/test" / new)
    photos = photos_in(tmp_path / "data")
    answers = fgvc.load(bundle).classify(photos)
    wrong = {p for p, answer in zip(photos, answers, strict=True) if answer.label != p.parent.name}
    (tmp_path / "data/test/雀/empty.jpg").touch()

    monkeypatch.chdir(tmp_path)
    eval_command(Path("dcl"), Path("data"))
    assert f"{100 - 100 * len(wrong) / 9:.1f} %" in capsys.readouterr().out
    out = tmp_path / "reports/eval-dcl"
    tables = {}
    for name in "mistakes", "classes", "skipped":
        with (out / f"{name}.csv").open(encoding="utf-8-sig") as file:
            tables[name] = list(csv.DictReader(file))
    assert {tmp_path / "data" / row["path"] for row in tables["mistakes"]} == wrong != set()
    assert {row["label"] for row in tables["classes"]} == {"'=1+1", "<script>x", "雀"}
    assert [row["path"] for row in tables["skipped"]] == ["test/雀/empty.jpg"]
    page = (out / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;x" in page
    assert "data:image/jpeg" in page


def test_training_photos_are_never_scored(bundle_of, run_of, birds, tmp_path):
    eval_command(bundle_of("dcl").folder, birds / "train", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["photos"] == 9
    assert "27 photos that the model was trained on" in summary["notes"][0]
    photo = run_of("dcl").photos().split("train")[0]
    (tmp_path / "one.csv").write_text(f"path,label\n{birds / photo.path},{photo.label}")
    with pytest.raises(DataError, match="not trained on"):
        eval_command(bundle_of("dcl").folder, tmp_path / "one.csv", tmp_path)
