"""The README's commands, as it prints them. CI runs those of its first block itself."""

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


@pytest.mark.slow
def test_from_photos_to_an_answer_over_http(birds, tmp_path):
    """Only the model is made small. The namespace leaves port 8000 free."""
    _, *blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "photos").symlink_to(birds)
    (tmp_path / "new-photos").symlink_to(birds / "test")
    shutil.copy(photos_in(birds)[0], tmp_path / "bird.jpg")
    script = f"""
        set -e
        trap 'kill $(jobs -p)' EXIT
        fgvc-train() {{ command fgvc-train "$@" --backbone {BACKBONE} --weights none --size 64 --epochs 1; }}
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
    answer = json.loads((tmp_path / "answer").read_text())
    assert answer["predictions"][0]["label"].endswith("barwing")
    assert len((tmp_path / "results.csv").read_text().splitlines()) == 10
    assert (tmp_path / "reports/eval-dcl/report.html").is_file()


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
