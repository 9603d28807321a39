"""`fgvc-classify`."""

import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fgvc
from fgvc.classify.cli import classify_command
from fgvc.classify.inputs import InputFile, find_files
from fgvc.classify.job import Job, Result
from fgvc.classify.output import ResultFile
from fgvc.images.framing import Box
from tests.serve.helpers import wait_until
from tests.support import photos_in, relabelled

LABELS = ["=1+1", "\x1b[2Jclear", '雀, "small"']
NAMES = ["a/b/c/deep.jpg", "a/no suffix", 'line\r\nbreak, "quoted".jpg', "=cmd.jpg", "雀.jpg"]


@pytest.fixture(scope="module")
def bundle(bundle_of, tmp_path_factory):
    return relabelled(bundle_of("racnn"), tmp_path_factory.mktemp("odd") / "odd", LABELS)


@pytest.fixture
def here(birds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, photo in zip([*NAMES, os.fsdecode(b"\xff.jpg")], photos_in(birds), strict=False):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, tmp_path / name)
    for name in "broken.jpg", "notes.txt", ".DS_Store":
        (tmp_path / name).write_text("text")
    (tmp_path / "a/circle").symlink_to(tmp_path)
    return tmp_path.relative_to(tmp_path)


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_each_file_gets_one_row_with_its_answer_or_its_error(bundle, here, capsys):
    out, named = here / "results.csv", [here, here / "a", here / "雀.jpg"]
    classify_command(bundle, named, out, overlays=here / "overlays")
    assert out.read_bytes().startswith(b"\xef\xbb\xbfpath,label,probability,unknown,error,")
    rows = rows_of(out)
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    by_path = {row["path"].lstrip("'"): row for row in rows}
    assert len(rows) == 7
    assert by_path.keys() == {*NAMES, "\\xff.jpg", "broken.jpg"}
    assert "not an image" in by_path["broken.jpg"]["error"]
    for name, answer in zip(NAMES, fgvc.load(bundle).classify(NAMES), strict=True):
        row = by_path[name]
        assert (row["label"].lstrip("'"), row["error"]) == (answer.label, "")
        assert float(row["probability"]) == pytest.approx(answer.probability, abs=1e-5)
        assert row["unknown"] == json.dumps(answer.unknown)
        overlay, photo = (np.asarray(Image.open(path), int) for path in (row["overlay"], name))
        assert np.abs(overlay - photo).mean() > 3
    assert "Skipped 1 file" in capsys.readouterr().out


def test_the_table_shows_no_control_character(bundle, here, capsys):
    classify_command(bundle, [here])
    table = capsys.readouterr().out
    assert len(table.strip().splitlines()) == 8
    assert "\x1b" not in table


@pytest.mark.parametrize("name", ["results.csv", "results.jsonl"])
def test_a_file_cut_at_any_byte_is_completed(bundle, here, name):
    out = here / name
    classify_command(bundle, [here], out)
    whole = out.read_bytes()
    in_a_cell = whole.find(b"line\r\n") + 6 if name.endswith("csv") else 200
    for length in 0, 2, in_a_cell, len(whole) - 9, len(whole) // 2, len(whole) - 1, len(whole):
        out.write_bytes(whole[:length])
        classify_command(bundle, [here], out, resume=True)
        if name.endswith("csv"):
            paths = [row["path"] for row in rows_of(out)]
        else:
            paths = [json.loads(line)["path"] for line in out.read_text().splitlines()]
        assert len(paths) == len(set(paths)) == 7


def test_an_existing_file_is_never_changed_unless_it_is_this_jobs(bundle, bundle_of, here):
    classify_command(bundle, [here / "a"], ours := here / "results.csv")
    for name in "theirs.csv", "theirs.jsonl":
        (here / name).write_text("my,own,data")
    for other, out, resume, message in (
        (bundle, ours, False, "--resume"),
        (bundle_of("dcl").folder, ours, True, "model version"),
        (bundle, here / "theirs.csv", True, "not the header"),
        (bundle, here / "theirs.jsonl", True, "did not write"),
    ):
        before = out.read_bytes()
        with pytest.raises(fgvc.FgvcError, match=message):
            classify_command(other, [here], out, resume)
        assert out.read_bytes() == before


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_job_goes_on(bundle_of, birds, tmp_path, stop):
    (photos := tmp_path / "photos").mkdir()
    for number in range(600):
        (photos / f"{number}.jpg").symlink_to(photos_in(birds)[0] if not number else "0.jpg")
    out = tmp_path / "results.csv"
    words = [sys.executable, "-m", "fgvc", bundle_of("dcl").folder, photos, "--out", out]
    # A shell's background jobs inherit an ignored SIGINT.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(words, preexec_fn=heed) as job:
        wait_until(lambda: out.exists() and out.stat().st_size > 2000)
        job.send_signal(stop)
    assert job.returncode
    before = out.read_bytes()
    assert subprocess.run([*words, "--resume"]).returncode == 0
    assert out.read_bytes().startswith(before)
    assert sorted(row["path"] for row in rows_of(out)) == sorted(map(str, photos.iterdir()))


def test_a_job_goes_on_from_another_folder(bundle, birds, tmp_path, monkeypatch):
    out = tmp_path / "results.csv"
    for day in "one", "two":
        (tmp_path / day).mkdir()
        shutil.copy(photos_in(birds)[0], tmp_path / day / "IMG_1.jpg")
        monkeypatch.chdir(tmp_path / day)
        classify_command(bundle, [Path()], out, resume=True)
    classify_command(bundle, [tmp_path], out, resume=True)
    assert [Path(row["relative_to"]).name for row in rows_of(out)] == ["one", "two"]


def test_a_disk_that_goes_away_stops_the_job(bundle, tmp_path):
    with pytest.raises(fgvc.FgvcError, match="no longer accessible"):
        list(Job(1).run(fgvc.load(bundle), [InputFile(str(tmp_path / "gone/photo.jpg"))]))


def saved_again(rows, encoding="utf-8", **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().rstrip("\r\n").encode(encoding, "replace")


@pytest.mark.parametrize("dialect", [{}, {"lineterminator": "\n", "quoting": csv.QUOTE_ALL}])
@pytest.mark.parametrize("notes", [{}, {"note": "mine"}])
def test_a_file_that_a_spreadsheet_saved_keeps_every_row(bundle, here, dialect, notes):
    classify_command(bundle, [here / "=cmd.jpg", here / "a/b"], out := here / "results.csv")
    rows = [notes | row | {"path": row["path"].lstrip("'"), "label": "x"} for row in rows_of(out)]
    out.write_bytes(before := saved_again(rows, **dialect))
    Path(rows[-1]["path"]).unlink()
    classify_command(bundle, [here], out, resume=True)
    assert out.read_bytes().startswith(before)
    assert rows_of(out)[: len(rows)] == rows
    assert len(rows_of(out)) == 7
    assert {row["version"] for row in rows_of(out)} == {rows[0]["version"]}


@pytest.mark.parametrize("box", [None, Box(1, 2, 30, 40)])
def test_a_last_row_is_redone_if_it_was_cut_at_any_byte(tmp_path, monkeypatch, box):
    (tmp_path / "雀").mkdir()
    monkeypatch.chdir(tmp_path / "雀")
    result, out = Result('a "b",\r\n雀.jpg', error="It is broken."), tmp_path / "out.csv"

    def finish():
        with ResultFile(out, Job(1, box=box), "0123abcd", True, cascade_off=bool(box)) as file:
            if not file.has(result.path):
                file.add(result)
        return out.read_bytes()

    whole = finish()
    for length in range(len(whole)):
        out.write_bytes(whole[:length])
        assert finish() == whole, length


def test_a_file_that_cannot_be_resumed_is_told_why(bundle, here):
    classify_command(bundle, [here], out := here / "results.csv")
    rows = rows_of(out)
    for content, cause in (
        (saved_again(rows, delimiter=";"), "semicolons"),
        (saved_again(rows, "utf-16"), "not UTF-8"),
        (saved_again([row | {"label": "Émeu"} for row in rows], "cp1252"), "line 2 is not UTF-8"),
        (saved_again([row | {"label_4": ""} for row in rows]), "a different --top-k"),
        (saved_again(rows).replace(b"familiarity", b"f"), "lacks or repeats familiarity"),
        (saved_again([row | {"variant": ""} for row in rows]), "which variant"),
        (saved_again(rows).replace(b"stage,variant,", b""), "an earlier fgvc"),
        (saved_again(rows) + b"\r\nTotal,7\r\n", "did not write"),
        (saved_again(rows) + b"\r\nTotal,7", "not a complete row"),
        (saved_again(rows[1:4]).replace(b"\r\n", b'\r\n"', 1), "quotes"),
    ):
        out.write_bytes(content)
        with pytest.raises(fgvc.FgvcError, match=cause):
            classify_command(bundle, [here], out, resume=True)
        assert out.read_bytes() == content


@pytest.mark.parametrize("name", ["results.csv", "results.jsonl"])
def test_rows_name_their_variant_and_resuming_mixes_in_no_other(bundle, here, name):
    out = here / name
    classify_command(bundle, [here / "a/b", here / "broken.jpg"], out, variant="fp16")
    before = out.read_bytes()
    with pytest.raises(fgvc.FgvcError, match="Add --variant fp16"):
        classify_command(bundle, [here], out, resume=True, variant="fp32")
    assert out.read_bytes() == before
    classify_command(bundle, [here], out, resume=True, variant="fp16")
    rows = rows_of(out) if "csv" in name else map(json.loads, out.read_text().splitlines())
    assert [(r["variant"], r["stage"]) for r in rows if r["label"]] == [("fp16", "full")] * 6


@pytest.mark.parametrize("name", ["results.csv", "results.jsonl"])
def test_a_box_applies_to_every_photo_and_one_that_it_misses_gets_an_error(bundle, here, name):
    Image.new("RGB", (90, 90)).save(here / "a/small.png")
    out, box = here / name, [100, -5, 300.5, 200]
    classify_command(bundle, [here / "a/b", here / "a/small.png"], out, box="100,-5,300.5,200.0")
    found, missed = rows_of(out) if "csv" in name else map(json.loads, out.read_text().splitlines())
    boxed, whole = (fgvc.load(bundle).classify(NAMES[0], box=b).probability for b in (box, None))
    assert whole != pytest.approx(boxed, abs=1e-6) == float(found["probability"])
    assert "90 x 90" in missed["error"]
    assert found["box"] == missed["box"] == (json.dumps(box) if "csv" in name else box)


def test_an_overlay_shows_the_box(bundle, here):
    classify_command(bundle, [here / "雀.jpg"], overlays=here / "maps", box="100,50,300,999")
    pixels = np.asarray(Image.open(next((here / "maps").iterdir())).convert("L"))
    assert pixels[60:, 101].min() > 230 > pixels[60:, 90].min()


@pytest.mark.parametrize("box", ["", "1,2,3", "9,9,1,1", "0,0,nan,9"])
def test_a_malformed_box_is_refused_before_a_file_is_made(bundle, here, box):
    with pytest.raises(fgvc.FgvcError, match="x1,y1,x2,y2"):
        classify_command(bundle, [here], here / "results.csv", box=box)
    assert not (here / "results.csv").exists()


@pytest.fixture(scope="module")
def cascade(zoom_bundle, tmp_path_factory):
    """The tiny glance has earned no threshold, so it is given one."""
    folder = shutil.copytree(zoom_bundle.folder, tmp_path_factory.mktemp("cascade") / "model")
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"cascade_threshold": 0}))
    return folder


@pytest.mark.parametrize("name", ["results.csv", "results.jsonl"])
@pytest.mark.parametrize(
    ("first", "second", "option"),
    [
        ({"cascade": False}, {}, "--no-cascade"),
        ({}, {"cascade": False}, "--no-cascade"),
        ({"box": "0,0,200,200"}, {"box": "0,0,200,201"}, "--box"),
        ({"box": "0,0,200,200"}, {}, "--box"),
        ({}, {"box": "0,0,200,200"}, "--box"),
        ({"top_k": 2}, {"top_k": 3}, "--top-k"),
        ({"top_k": 9}, {"top_k": 1}, "--top-k"),
    ],
)
def test_resuming_mixes_in_no_other_options(cascade, here, name, first, second, option):
    classify_command(cascade, [here / "a/b"], out := here / name, **first)
    before = out.read_bytes()
    with pytest.raises(fgvc.FgvcError, match=f"a different {option}"):
        classify_command(cascade, [here / "a"], out, resume=True, **second)
    assert out.read_bytes() == before
    classify_command(cascade, [here / "a"], out, resume=True, **first)
    assert out.read_bytes().startswith(before)
    assert out.read_bytes() != before


def test_an_overlay_is_never_replaced(bundle, bundle_of, here):
    classify_command(bundle, [here / "雀.jpg"], overlays=here / "maps")
    (overlay,) = (here / "maps").iterdir()
    overlay.write_text("drawn on")
    for model in bundle, bundle_of("dcl").folder:
        classify_command(model, [here / "雀.jpg"], overlays=here / "maps")
    assert overlay.read_text() == "drawn on"
    assert len(list((here / "maps").iterdir())) == 2


def test_folders_that_link_to_each_other_give_each_file_once_by_its_own_name(tmp_path):
    names = [f"photos/{number}/deep" for number in range(5)] + ["outside/x", "outside/y"]
    for name in names:
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "photo.jpg").touch()
        for number, other in enumerate(names):
            (tmp_path / name / f"link {number}").symlink_to(tmp_path / other)
    found = [Path(file.path) for file in find_files([tmp_path / "photos"])]
    assert sorted(path.resolve() for path in found) == sorted(
        tmp_path / n / "photo.jpg" for n in names
    )
    assert sum(path == path.resolve() for path in found) == 5
