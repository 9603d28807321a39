"""One contract for every runtime. A case is skipped, with the reason, where it cannot start."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch

import fgvc
from fgvc.bundle.agreement import require_agreement
from fgvc.bundle.probes import probe_images
from fgvc.runtimes import RUNTIMES
from fgvc.runtimes.base import RuntimeOptions
from fgvc.runtimes.cpu import CpuRuntime
from fgvc.runtimes.replicas import Replicas
from fgvc.runtimes.selection import unavailable
from fgvc.runtimes.startup import check_against_fp32, padded_sizes
from fgvc_train.methods import METHODS
from tests.support import SIZE

CASES = [
    (name, variant, "auto")
    for name, entry in RUNTIMES.items()
    for variant in entry.variants
    if variant != "int8"  # It is held to its accuracy instead, by export's tests.
]
CASES.append(("torch", "fp16", "cpu"))
IMAGES = probe_images(13, SIZE, SIZE, seed=7)


def load_or_skip(bundle, name, variant, device):
    if reason := unavailable(name, RuntimeOptions(device=device)):
        pytest.skip(reason)
    if variant not in bundle.variants("model", name):
        pytest.skip(f"Export did not offer {variant} on this CPU")
    return fgvc.load(bundle.folder, runtime=name, variant=variant, device=device, max_batch=6)


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def runtime(request, bundle_of):
    with load_or_skip(bundle_of("dcl"), *request.param) as classifier:
        assert (classifier.runtime.name, classifier.runtime.file.precision) == request.param[:2]
        yield classifier.runtime


@pytest.fixture(scope="module")
def expected(run_of):
    model = run_of("dcl").load_model()
    outputs = model.deploy()(model.normalise(torch.from_numpy(IMAGES)))
    return {name: values.numpy() for name, values in outputs.items()}


def assert_rows(runtime, outputs, expected, rows):
    assert list(outputs) == list(expected)
    assert {values.dtype for values in outputs.values()} == {np.dtype(np.float32)}
    wanted = {name: values[rows] for name, values in expected.items()}
    require_agreement(wanted, outputs, runtime.file.precision, "{}")
    # Rounding may be within the tolerance, but each row must be nearest to its own image's.
    gaps = np.abs(outputs["embedding"][:, None] - expected["embedding"]).sum(2)
    assert gaps.argmin(1).tolist() == list(rows)


@pytest.mark.parametrize("count", [1, 2, 3, 6, 13])
def test_any_batch_gives_the_training_models_outputs(runtime, expected, count):
    assert_rows(runtime, runtime.run(IMAGES[:count]), expected, range(count))


def test_results_outlive_later_calls(runtime, expected):
    first = runtime.run(list(IMAGES[:2]))
    for start in range(2, 6):
        runtime.run(IMAGES[start : start + 2])
    assert_rows(runtime, first, expected, range(2))


def test_threads_get_their_own_results(runtime, expected):
    batches = [range(start % 9, start % 9 + 1 + start % 4) for start in range(48)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda rows: runtime.run(IMAGES[rows]), batches))
    for rows, outputs in zip(batches, results, strict=True):
        assert_rows(runtime, outputs, expected, rows)


@pytest.mark.parametrize("images", [IMAGES[:0], IMAGES[:, 1:], IMAGES.astype(np.float32)])
def test_a_wrong_batch_is_refused_and_harms_nothing(runtime, expected, images):
    with pytest.raises(ValueError, match="image"):
        runtime.run(images)
    assert_rows(runtime, runtime.run(IMAGES[:1]), expected, range(1))


@pytest.mark.parametrize("case", [case for case in CASES if case[1] == "fp16"], ids="-".join)
@pytest.mark.parametrize("method", METHODS)
def test_every_methods_graphs_agree_with_fp32_until_closed(bundle_of, method, case):
    with load_or_skip(bundle_of(method), *case) as classifier:
        for graph in classifier.runtimes.values():
            check_against_fp32(graph, [1, 3])
    with pytest.raises(fgvc.FgvcError, match="closed"):
        classifier.classify(IMAGES[0])


def test_the_start_up_check_refuses_a_runtime_that_is_wrong_at_one_batch_size(bundle_of):
    runtime = fgvc.load(bundle_of("dcl").folder, runtime="cpu").runtime
    sound = runtime._run
    runtime._run = lambda inputs: sound([inputs[0][::-1]] if len(inputs[0]) == 3 else inputs)
    check_against_fp32(runtime, [1, 2, 4])
    with pytest.raises(fgvc.VerificationError, match="disagrees with the FP32 graph"):
        check_against_fp32(runtime, [1, 2, 3])


def test_padded_sizes():
    assert padded_sizes(1) == (1,)
    assert padded_sizes(6) == (1, 2, 4, 6)
    assert padded_sizes(32) == (1, 2, 4, 8, 10, 12, 14, 16, 20, 24, 28, 32)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
class TestWithoutAGpu:
    @pytest.mark.parametrize(
        "options", [{"runtime": "cuda"}, {"runtime": "torch"}, {"device": "cuda"}], ids=str
    )
    def test_asking_for_one_names_the_cause(self, bundle_of, options):
        with pytest.raises(fgvc.RuntimeUnavailableError, match=r"NVIDIA driver|named 'cuda'"):
            fgvc.load(bundle_of("dcl").folder, **options)

    def test_asking_for_tensorrt_names_the_cause(self, bundle_of):
        with pytest.raises(fgvc.RuntimeUnavailableError, match=r"\[gpu,tensorrt\]|NVIDIA driver"):
            fgvc.load(bundle_of("dcl").folder, runtime="tensorrt")

    def test_auto_never_imports_torch(self, bundle_of):
        program = "import fgvc, sys; fgvc.load(sys.argv[1]); sys.exit('torch' in sys.modules)"
        subprocess.run([sys.executable, "-c", program, bundle_of("dcl").folder], check=True)


def test_several_devices_share_the_batches(bundle_of, expected, monkeypatch):
    """CPU runtimes stand in for the GPUs."""
    calls = []

    class OnGpu(CpuRuntime):
        def __init__(self, file, options):
            super().__init__(file, options)
            self.device = f"cuda:{options.gpu_index}"

        def _run(self, inputs):
            calls.append(self.device)
            return super()._run(inputs)

    monkeypatch.setattr("fgvc.runtimes.cpu.runtime_for", lambda _: OnGpu)
    with fgvc.load(bundle_of("dcl").folder, runtime="cpu", device="cuda:0,2") as classifier:
        runtime = classifier.runtime
        assert runtime.device == "cuda:0; cuda:2"
        assert runtime.concurrency == sum(replica.concurrency for replica in runtime.replicas)
        test_threads_get_their_own_results(runtime, expected)
    assert set(calls) == {"cuda:0", "cuda:2"}
    with pytest.raises(fgvc.FgvcError, match="closed"):
        runtime.replicas[1].run(IMAGES)


def test_a_dead_device_is_retired_but_the_last_one_never(bundle_of, expected):
    """CPU runtimes stand in for the GPUs."""
    dead, sound = (fgvc.load(bundle_of("dcl").folder, runtime="cpu").runtime for _ in range(2))
    runtime = Replicas([dead, sound])
    dead._run = Mock(side_effect=fgvc.FgvcError("CUDA failed"))
    test_threads_get_their_own_results(runtime, expected)
    assert dead._run.call_count == dead.concurrency
    with patch.object(sound, "_run", dead._run), pytest.raises(fgvc.FgvcError, match="CUDA"):
        runtime.run(IMAGES[:1])
    assert_rows(runtime, runtime.run(IMAGES[:1]), expected, range(1))
