"""The README's commands, as it prints them. CI runs those of its first block itself."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import BACKBONE, on_loopback_alone, photos_in

ROOT = Path(__file__).parents[1]
# Enough for the tiny backbone to learn the drawn birds from random weights.
RECIPE = "--epochs 25 --batch-size 8 --lr 3e-3 --set head_lr_factor=1"


@pytest.mark.slow
def test_from_photos_to_an_answer_over_http(birds, tmp_path):
    """Only the model is made small. The namespace leaves port 8000 free."""
    _, *blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "photos").symlink_to(birds)
    (tmp_path / "new-photos").symlink_to(birds / "test")
    photo = photos_in(birds / "test")[0]
    shutil.copy(photo, tmp_path / "bird.jpg")
    script = f"""
        set -e
        trap 'kill $(jobs -p)' EXIT
        fgvc-train() {{ command fgvc-train "$@" --backbone {BACKBONE} --weights none --size 64 {RECIPE}; }}
        fgvc-serve() {{ command fgvc-serve "$@" >/dev/null & }}
        curl() {{ command curl -s --noproxy '*' --retry 60 --retry-delay 1 --retry-connrefused "$@" >answer; }}
        {"".join(blocks)}
    """  # noqa: E501
    programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        on_loopback_alone("bash", "-c", script),
        cwd=tmp_path,
        env=os.environ | {"PATH": programs},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stderr
    assert "Next: fgvc-export --method dcl --fp16\n" in result.stdout
    assert "adversarial head" in result.stdout
    assert "Verified model.fp16.onnx" in result.stdout
    with (tmp_path / "results.csv").open(encoding="utf-8-sig") as file:
        rows = {Path(row["path"]).relative_to("new-photos"): row for row in csv.DictReader(file)}
    assert len(rows) == 9
    # A model that learned nothing gets about 3. CPUs round differently, so allow 2 mistakes.
    right = sum(row["label"] == path.parent.name for path, row in rows.items())
    assert right >= 7
    summary = json.loads((tmp_path / "reports/eval-dcl/summary.json").read_text())
    assert summary["top1"]["percent"] == pytest.approx(100 * right / 9)
    served = json.loads((tmp_path / "answer").read_text())["predictions"][0]
    row = rows[photo.relative_to(birds / "test")]
    assert served["label"] == row["label"]
    assert served["probability"] == pytest.approx(float(row["probability"]), abs=0.02)


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in *ROOT.glob("*.md"), *ROOT.glob("docs/*.md"):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert not broken
