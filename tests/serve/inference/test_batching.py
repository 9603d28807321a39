"""The queue's behaviour, against a stand-in runtime that runs only when the test lets it."""

import asyncio
from types import SimpleNamespace

import pytest

from fgvc_serve.inference.batching import Batcher
from fgvc_serve.inference.model import Backlog
from tests.serve.helpers import library
from tests.serve.inference.gated import GatedRuntime, image


@pytest.fixture
def runtime(bundle_of):
    return GatedRuntime(library(bundle_of("dcl")).runtime.file)


def test_a_lone_job_starts_with_no_timer_and_later_ones_form_batches(runtime):
    async def scenario():
        batcher = Batcher(runtime)
        results = [batcher([image(0)])]
        await asyncio.sleep(0)  # One turn of the loop, and no time.
        results += [batcher([image(value)]) for value in range(1, 7)]
        runtime.gate.set()
        return [result.row["logits"][0] for result in await asyncio.gather(*results)]

    assert asyncio.run(scenario()) == list(range(7))
    assert runtime.batches == [[0], [1, 2, 3, 4], [5, 6]]


def test_the_backlog_is_timed_while_there_is_work_and_never_while_idle(monkeypatch):
    clock, backlog = [0.0], Backlog(seconds_per_image=0.001)
    monkeypatch.setattr(
        "fgvc_serve.inference.model.time", SimpleNamespace(monotonic=lambda: clock[0])
    )
    for _ in range(100):
        clock[0] += 60
        with backlog, backlog:
            clock[0] += 0.2
    with backlog, backlog, backlog:
        assert backlog.seconds == pytest.approx(0.3, rel=0.05)
