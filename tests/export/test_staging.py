"""The folder that export writes to."""

import os
import shutil
import subprocess
import sys

import pytest

import fgvc
from fgvc_export.exporting import Formats, export
from fgvc_export.staging import staged
from tests.serve.helpers import wait_until
from tests.support import on_loopback_alone


def words(run, out):
    return [sys.executable, "-m", "fgvc_export", "--run", run.folder, "--out", out]


def test_a_second_export_into_one_folder_is_refused_and_harms_nothing(learned_run, tmp_path):
    with staged(tmp_path / "out") as folder:
        (folder / "model.onnx").touch()
        with pytest.raises(fgvc.BundleError, match="Another export"):
            export(learned_run, tmp_path / "out", Formats())
        assert (folder / "model.onnx").exists()
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_next_export_clears_what_a_killed_one_left(learned_run, run_of, tmp_path):
    with subprocess.Popen(words(run_of("dcl"), out := tmp_path / "out")) as process:
        wait_until(lambda: any(out.rglob("model.onnx")), 120)
        with pytest.raises(fgvc.BundleError, match="Another export"):
            export(learned_run, out, Formats())
        process.kill()
    export(learned_run, out, Formats())
    assert not list(tmp_path.rglob(".*"))


def test_a_kill_between_the_last_moves_is_made_good(bundle_of, tmp_path):
    """The state is set up by hand, as the moment is too short to hit."""
    stage = shutil.copytree(bundle_of("dcl").folder, tmp_path / ".export.partial/bundle")
    (stage / "model.onnx").rename(tmp_path / "model.onnx")
    with staged(tmp_path):
        assert fgvc.load(tmp_path, runtime="cpu").manifest == bundle_of("dcl").manifest


@pytest.mark.slow
def test_out_may_be_a_mount_point_in_a_read_only_folder(learned_run, tmp_path):
    (volume := tmp_path / "volume/lost+found").mkdir(parents=True)
    (tmp_path / "image/out").mkdir(parents=True)
    mounts = "mount --bind -o ro image image && mount --bind volume image/out"
    script = ["unshare", "--mount", "sh", "-c", f'{mounts} || exit 77; exec "$@"', "sh"]
    done = subprocess.run(
        on_loopback_alone(*script, *words(learned_run, "image/out")), cwd=tmp_path
    )
    if done.returncode == 77:
        pytest.skip("This machine allows no bind mount")
    assert done.returncode == 0
    assert fgvc.load(volume.parent).labels == learned_run.config.labels


def test_a_path_that_is_not_utf8_is_refused_at_once(learned_run, bundle_of, tmp_path):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    with pytest.raises(fgvc.BundleError, match=r"caf\\xe9/dcl is not UTF-8.*--out"):
        export(learned_run, odd / "dcl", Formats())
    assert not odd.exists()
    shutil.copytree(bundle_of("dcl").folder, odd / "dcl")
    with pytest.raises(fgvc.BundleError, match="not UTF-8"):
        fgvc.load(odd / "dcl")
    (tmp_path / "link").symlink_to(odd / "dcl")
    assert fgvc.load(tmp_path / "link").name == "link"
