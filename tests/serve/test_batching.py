"""The queue's behaviour, against a stand-in runtime that runs only when the test lets it."""

import asyncio
import threading

import httpx
import numpy as np
import pytest

import fgvc
from fgvc_serve.app import create_app
from fgvc_serve.batching import Batcher
from fgvc_serve.exchange import ModelEnd, WorkerEnd, create_exchange
from fgvc_serve.models import ModelCard, ServedModel
from fgvc_serve.service import Service
from fgvc_serve.settings import Limits
from tests.support import SIZE, encoded


class GatedRuntime:
    """Its first logit is the image's first pixel. A pixel of 13 makes it fail."""

    max_batch, concurrency = 4, 1

    def __init__(self, file):
        self.file, self.batches, self.gate, self.broken = file, [], threading.Event(), False

    def run(self, images):
        values = [int(image[0, 0, 0]) for image in images]
        self.batches.append(values)
        assert self.gate.wait(30)
        if self.broken or 13 in values:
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


def client_for(classifier, runtime, limits):
    card = ModelCard.of("dcl", classifier)
    service = Service(
        [ServedModel(card, classifier.manifest, {"model": Batcher(runtime)})], limits, 2
    )
    transport = httpx.ASGITransport(create_app(service))
    return service, httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")


def test_a_lone_job_starts_with_no_timer_and_later_ones_form_batches(runtime):
    async def scenario():
        batcher = Batcher(runtime)
        results = [batcher([image(0)])]
        await asyncio.sleep(0)  # One turn of the loop, and no time.
        results += [batcher([image(value)]) for value in range(1, 7)]
        runtime.gate.set()
        return [row["logits"][0] for row in await asyncio.gather(*results)]

    assert asyncio.run(scenario()) == list(range(7))
    assert runtime.batches == [[0], [1, 2, 3, 4], [5, 6]]


def test_a_full_queue_refuses_at_once_and_recovers(classifier, runtime):
    async def scenario():
        service, client = client_for(classifier, runtime, Limits(max_queue=3))

        def post():
            return client.post("/classify", content=encoded(image(1)))

        accepted = [asyncio.create_task(post()) for _ in range(3)]
        await until(lambda: service._admitted == 3)
        refused, probe = await post(), await client.get("/readyz")
        runtime.gate.set()
        return refused, [probe, *await asyncio.gather(*accepted), await post()]

    refused, others = asyncio.run(scenario())
    assert (refused.status_code, refused.json()["code"]) == (503, "overloaded")
    assert refused.headers["Retry-After"] == "1"
    assert [response.status_code for response in others] == [200] * 5


def test_a_failing_runtime_gives_500_and_is_not_ready_until_it_recovers(classifier, runtime):
    async def scenario():
        _, client = client_for(classifier, runtime, Limits())
        runtime.gate.set()
        runtime.broken = True
        failed = await client.post("/classify", content=encoded(image(1)))
        probes = [await client.get("/healthz"), await client.get("/readyz")]
        runtime.broken = False
        return failed, [*probes, await client.get("/readyz")]

    failed, probes = asyncio.run(scenario())
    assert (failed.status_code, failed.json()["code"]) == (500, "model_failed")
    assert "secret" not in failed.text
    assert [probe.status_code for probe in probes] == [200, 503, 200]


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
        values = [row["logits"][0] for row in await jobs]
        with pytest.raises(fgvc.FgvcError):
            await worker([image(13)])
        model._transport.close()
        with pytest.raises(fgvc.FgvcError):
            await worker([image(1)])
        return values

    assert asyncio.run(scenario()) == list(range(20, 120))
