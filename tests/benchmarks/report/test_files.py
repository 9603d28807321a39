"""No command replaces a file that it did not write."""

import pytest

from fgvc import FgvcError
from fgvc_bench.evaluation.cli import eval_command
from fgvc_bench.evaluation.report import FILES
from fgvc_bench.report.page import write_page
from fgvc_bench.report.sections import publish
from fgvc_bench.suites.methods import Setup, compare_methods
from fgvc_train.run.folder import RunStatus, lock_folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", FILES)
def test_evaluation_stops_before_its_work(bundle_of, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(FgvcError, match=f"holds {name}"):
        eval_command(bundle_of("dcl").folder, tmp_path / "no photos yet", tmp_path)
    assert contents(tmp_path) == {name: b"mine"}


def test_evaluation_replaces_its_own_files_unless_they_were_edited(bundle_of, birds, tmp_path):
    eval_command(bundle_of("dcl").folder, birds, tmp_path)
    eval_command(bundle_of("dcl").folder, birds, tmp_path, "train")
    assert contents(tmp_path).keys() == {*FILES, ".fgvc-written"}
    with (tmp_path / "mistakes.csv").open("a") as file:
        file.write("my note")
    before = contents(tmp_path)
    with pytest.raises(FgvcError, match=r"holds mistakes\.csv,"):
        eval_command(bundle_of("dcl").folder, birds, tmp_path)
    assert contents(tmp_path) == before


def test_benchmarks_replace_only_their_own_reports(tmp_path):
    for name in "training.md", "report.html":
        (tmp_path / name).write_text("mine")
    for _ in range(2):
        publish("load", [], tmp_path)
    before = contents(tmp_path)
    with pytest.raises(FgvcError, match=r"training\.md"):
        publish("training", [], tmp_path)
    with pytest.raises(FgvcError, match=r"report\.html"):
        write_page(tmp_path)
    assert contents(tmp_path) == before


def test_comparing_methods_stops_before_it_trains_any(birds, tmp_path):
    (folder := tmp_path / "dcl").mkdir()
    (folder / "scores.json").write_text('{"mine": 1}')
    with pytest.raises(FgvcError, match=r"scores\.json does not hold"):
        compare_methods(["dcl"], Setup(birds, "resnet18", 32, 1, "none"), tmp_path)
    assert [*tmp_path.iterdir()] == [folder]
    assert contents(folder) == {"scores.json": b'{"mine": 1}'}


@pytest.mark.parametrize("name", [".photo.jpg.partial", ".lock", "skipped.csv"])
def test_training_and_importing_leave_a_folder_with_any_file_of_the_users(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(FgvcError, match="not empty"), lock_folder(tmp_path, True, RunStatus.NEW):
        pass
    assert contents(tmp_path) == {name: b"mine"}
