import pytest

from fgvc_train.errors import RunError
from fgvc_train.run.folder import RunStatus, lock_folder
from fgvc_train.training import train
from tests.support import tiny_request


def test_neither_a_run_nor_other_files_are_overwritten(birds, run_of, tmp_path):
    with pytest.raises(RunError, match=r"overwritten\. Choose"):
        train(tiny_request("dcl", birds, run_of("dcl").folder))
    (tmp_path / "model.safetensors").write_text("the user's")
    with pytest.raises(RunError, match="another --out"):
        train(tiny_request("dcl", birds, tmp_path, resume=True))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the user's"]


def test_two_trainings_cannot_share_a_folder(birds, tmp_path):
    with (
        lock_folder(tmp_path, False, RunStatus.NEW),
        pytest.raises(RunError, match="Another command"),
    ):
        train(tiny_request("dcl", birds, tmp_path, resume=True))
