import os
import time
from functools import partial

import pytest

from fgvc.errors import FgvcError
from fgvc_bench.harness.jobs import Job


def test_a_job_gives_its_result_or_its_fault_and_ends_at_the_deadline():
    jobs = [
        Job(partial(*call)) for call in ((pow, 2, 5), (int, "x"), (os._exit, 3), (time.sleep, 999))
    ]
    later = time.monotonic() + 60
    assert jobs[0].result(later) == 32
    with pytest.raises(FgvcError, match="ValueError"):
        jobs[1].result(later)
    with pytest.raises(FgvcError, match="code 3"):
        jobs[2].result(later)
    with pytest.raises(TimeoutError):
        jobs[3].result(time.monotonic() + 0.1)
    assert not jobs[3]._process.is_alive()
