"""The queue's behaviour, against a stand-in runtime that runs only when the test lets it."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import fgvc
from fgvc_serve.inference.backlog import Backlog
from fgvc_serve.inference.batching import Batcher
from fgvc_serve.processes.shared_memory import ModelEnd, WorkerEnd, create_exchange
from tests.support import SIZE


class GatedRuntime:
    """Its first logit is the image's first pixel. A pixel of 13 makes it fail."""

    max_batch, concurrency = 4, 1

    def __init__(self, file):
        self.file, self.batches, self.gate = file, [], threading.Event()

    def run(self, images):
        values = [int(image[0, 0, 0]) for image in images]
        self.batches.append(values)
        assert self.gate.wait(30)
        if 13 in values:
            raise RuntimeError("secret detail")
        return {"logits": np.array([[value, 0, 0] for value in values], np.float32)}


@pytest.fixture
def classifier(bundle_of):
    return fgvc.load(bundle_of("dcl").folder, runtime="cpu")


@pytest.fixture
def runtime(classifier):
    return GatedRuntime(classifier.runtime.file)


def image(value):
    return np.full((SIZE, SIZE, 3), value, np.uint8)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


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
    clock, backlog = [0.0], Backlog(seconds_each=0.001)
    monkeypatch.setattr(
        "fgvc_serve.inference.backlog.time", SimpleNamespace(monotonic=lambda: clock[0])
    )
    for _ in range(100):
        clock[0] += 60
        with backlog, backlog:
            clock[0] += 0.2
    with backlog, backlog, backlog:
        assert backlog.seconds == pytest.approx(0.3, rel=0.05)


def test_shared_slots_give_each_job_its_own_result_through_failure_and_cancellation(runtime):
    async def scenario():
        ours, theirs = create_exchange(runtime)
        model, worker = ModelEnd(ours, Batcher(runtime)), WorkerEnd(theirs)
        await model.connect()
        await worker.connect()
        abandoned = asyncio.create_task(worker([image(7)]))
        await until(lambda: runtime.batches)
        abandoned.cancel()
        jobs = asyncio.gather(*(worker([image(value)]) for value in range(20, 120)))
        runtime.gate.set()
        values = [result.row["logits"][0] for result in await jobs]
        with pytest.raises(fgvc.FgvcError):
            await worker([image(13)])
        model.close()
        with pytest.raises(fgvc.FgvcError):
            await worker([image(1)])
        return values

    assert asyncio.run(scenario()) == list(range(20, 120))
