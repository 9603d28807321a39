"""Both ends of a channel in one process, against a stand-in runtime."""

import asyncio

import pytest

import fgvc
from fgvc_serve.inference.batching import Batcher
from fgvc_serve.processes.shared_memory import GraphClient, GraphServer, create_endpoints
from tests.serve.helpers import library
from tests.serve.inference.gated import GatedRuntime, image


@pytest.fixture
def runtime(bundle_of):
    return GatedRuntime(library(bundle_of("dcl")).runtime.file)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


def test_shared_slots_give_each_job_its_own_result_through_failure_and_cancellation(runtime):
    async def scenario():
        ours, theirs = create_endpoints(runtime)
        model, worker = GraphServer(ours, Batcher(runtime)), GraphClient(theirs)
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
