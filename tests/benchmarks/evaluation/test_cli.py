import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fgvc
from fgvc_bench.evaluation import predictions
from fgvc_bench.evaluation.cli import eval_command
from fgvc_bench.models.untrained import sending_on
from fgvc_train.data import find_photos
from fgvc_train.data.screening import screen
from fgvc_train.errors import DataError
from tests.support import photos_in, relabelled, write_photos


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


def test_a_zooms_heat_map_is_compared_with_its_own_centre(
    untrained_zoom, tmp_path, capsys, monkeypatch
):
    photos = screen(find_photos(untrained_zoom.folder.with_name("photos")))
    boxed = photos.holding(p.model_copy(update={"box": (0, 0, 200, 200)}) for p in photos.photos)
    monkeypatch.setattr(predictions, "unseen_photos", lambda *_: (boxed, []))
    sending_on(untrained_zoom, 25, [(photos.root / p.path).read_bytes() for p in photos.photos])
    eval_command(untrained_zoom.folder, photos.root, tmp_path / "report", variant="fp32")
    assert "The glance answered 75% of them" in capsys.readouterr().out
    in_box = json.loads((tmp_path / "report/summary.json").read_text())["in_box"]
    assert list(in_box) == ["peak", "centre", "map_centre"]


def test_it_needs_nothing_beyond_the_eval_extra(bundle_of, birds, tmp_path):
    """Blocked imports stand in for such an install here. `.ci/install` makes a real one."""
    blocked = ["torch", "timm", "torchvision", "sklearn", "onnx", "safetensors", "fastapi"]
    blocked += ["cpuinfo", "filelock", "litserve", "tensorboard"]
    # Not through `sys.modules`, where scipy would take the placeholder for torch itself.
    program = f"""
import sys

class Blocker:
    def find_spec(self, name, *_):
        if name in {blocked}:
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Blocker())
import fgvc_bench.evaluation.__main__
"""
    others = write_photos(tmp_path / "others", "a.png", "b.png")
    arguments = [bundle_of("dcl").folder, "--data", birds, "--unknown", others, "--out", tmp_path]
    result = subprocess.run(
        [sys.executable, "-c", program, *arguments, "--device", "cpu"],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["photos"], summary["unknown"][0]["photos"]) == (9, 2)
