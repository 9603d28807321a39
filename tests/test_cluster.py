"""Both commands on a real Ray cluster of two nodes. Ray would listen on every interface."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import on_loopback_alone


def test_serving_scales_and_survives_a_killed_replica_and_folders_classify(
    bundle_of, birds, tmp_path
):
    scenario = "-m", "tests.cluster_scenario", bundle_of("dcl").folder, birds, tmp_path
    with TemporaryDirectory(ignore_cleanup_errors=True) as short:  # for the paths of its sockets
        result = subprocess.run(
            on_loopback_alone(sys.executable, *scenario),
            cwd=Path(__file__).parents[1],
            env=os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": short, "HOME": short},
            capture_output=True,
            text=True,
            timeout=480,
        )
    assert result.returncode == 0, result.stdout + result.stderr
    print(result.stdout, result.stderr)
