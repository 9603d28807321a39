"""Both commands on a real Ray cluster of two nodes. Ray would listen on every interface."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support import on_loopback_alone


def run_alone(*words):
    """With an empty home folder. Every process that it starts ends with it."""
    together = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"
    own = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    own["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), own["PATH"]])
    with TemporaryDirectory(ignore_cleanup_errors=True) as short:  # for the paths of its sockets
        result = subprocess.run(
            on_loopback_alone(*together, sys.executable, "-m", *words),
            cwd=Path(__file__).parents[1],
            env=own | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": short, "HOME": short},
            capture_output=True,
            text=True,
            timeout=480,
        )
    assert result.returncode == 0, result.stdout + result.stderr
    print(result.stdout, result.stderr)


@pytest.mark.slow
def test_serving_scales_and_survives_a_killed_replica_and_folders_classify(
    bundle_of, birds, tmp_path
):
    run_alone("tests.cluster_scenario", bundle_of("dcl").folder, birds, tmp_path)


@pytest.mark.slow
def test_the_documented_commands_work_as_typed_and_a_missing_token_is_named(
    bundle_of, birds, tmp_path
):
    run_alone("tests.cluster_manual", bundle_of("dcl").folder, birds, tmp_path)
