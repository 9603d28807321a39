from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper

import fgvc
from fgvc.bundle.probes import probe_images
from fgvc.runtimes.base import RuntimeOptions
from fgvc.runtimes.cpu import CpuRuntime
from fgvc.runtimes.selection import unavailable
from fgvc_export import exporting
from fgvc_export.exporting import Formats, export
from fgvc_export.graph.int8 import write_int8
from fgvc_export.graph.modules import FromPixels, in_fp32
from fgvc_export.graph.rounding import round_filters
from fgvc_export.graph.stems import WideStem
from fgvc_export.graph.writers import example_inputs
from fgvc_train.methods import METHODS
from tests.support import FAMILIES, SIZE, build, disturb, held_out_of

# The baseline ships DCL's graph.
DISTINCT = [
    pytest.param(name, marks=() if name == "dcl" else pytest.mark.slow)
    for name in METHODS
    if name != "baseline"
]


@pytest.fixture(scope="module")
def int8_of(run_of, tmp_path_factory):
    models, formats = tmp_path_factory.mktemp("int8"), Formats(int8=True, max_drop=100)
    return cache(lambda method: export(run_of(method), models / method, formats))


def integer_weights(path):
    tensors = onnx.load(path).graph.initializer
    return {t.name: numpy_helper.to_array(t) for t in tensors if t.data_type == TensorProto.INT8}


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@given(st.integers(0, 2**32), st.sampled_from([(1, 1), (3, 3), ()]), st.sampled_from([64, 127]))
def test_rounding_errors_cancel_over_each_kernel_and_filter(seed, kernel, steps):
    filters = np.random.default_rng(seed).normal(size=(5, 24, *kernel)).astype(np.float32)
    filters[0] = 0
    exact, rounded = (x.reshape(5, 24, -1) for x in (filters, round_filters(filters, steps)))
    assert not rounded[0].any()
    step = np.abs(exact[1:]).max((1, 2), keepdims=True) / steps
    whole, errors = rounded[1:] / step, (rounded - exact)[1:] / step
    np.testing.assert_allclose(whole, whole.round(), atol=1e-4)
    np.testing.assert_allclose(np.abs(whole).max((1, 2)), steps, atol=1e-4)
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum(2)).max() < 1
    assert np.abs(errors.sum((1, 2))).max() < 0.501


@given(st.integers(1, 7), st.integers(0, 3), st.integers(8, 13))
def test_a_wide_stem_equals_its_convolution(kernel, padding, side):
    torch.manual_seed(0)
    stem, images = torch.nn.Conv2d(3, 4, kernel, 2, padding), torch.randn(2, 3, side, side)
    torch.testing.assert_close(WideStem(stem)(images), stem(images), atol=1e-5, rtol=0)


@pytest.mark.parametrize("runtime", ["cpu", "openvino"])
@pytest.mark.parametrize("method", DISTINCT)
def test_int8_stays_close_to_fp32_whatever_the_batch(method, runtime, run_of, int8_of):
    if reason := unavailable(runtime, RuntimeOptions()):
        pytest.skip(reason)
    folder, pixels = int8_of(method).folder, held_out_of(run_of(method), None).pixels
    fp32, int8 = (fgvc.load(folder, runtime=runtime, variant=v).runtime for v in ("fp32", "auto"))
    assert int8.file.precision == "int8"
    expected, actual = fp32.run(pixels), int8.run(pixels)
    assert {k: v.shape for k, v in actual.items()} == {k: v.shape for k, v in expected.items()}
    assert 0 < relative_error(actual["embedding"], expected["embedding"]) < 0.25
    # The last bit of a box depends on the batch, and can tip a zoomed pixel into the next integer.
    slack = 0.05 * np.ptp(actual["logits"]) if "boxes" in actual else 1e-4
    np.testing.assert_allclose(int8.run(pixels[2:3])["logits"][0], actual["logits"][2], atol=slack)
    if "poses" in expected:  # The localiser and the search stay in float.
        np.testing.assert_allclose(actual["boxes"], expected["boxes"], atol=1e-5)


@pytest.mark.parametrize("method", DISTINCT)
def test_weights_have_seven_bits_so_that_no_cpu_saturates(method, int8_of):
    weights = integer_weights(int8_of(method).folder / "model.int8.onnx")
    assert sum(values.size for values in weights.values()) > 100_000
    assert max(np.abs(values.astype(int)).max() for values in weights.values()) == 64


@pytest.mark.parametrize("backbone", FAMILIES)
@pytest.mark.slow
def test_each_family_quantises_in_both_forms_and_tensorrts_is_symmetric(backbone, tmp_path):
    model, pixels = disturb(build("baseline", backbone)), probe_images(8, SIZE, SIZE)
    module = in_fp32(FromPixels(model.normalise, model.deploy()), example_inputs(1, SIZE))
    expected = module(torch.from_numpy(pixels))
    paths = {form: tmp_path / f"{form}.onnx" for form in ("asymmetric", "symmetric")}
    write_int8(module, list(expected), pixels, paths)
    as_written = onnxruntime.SessionOptions()  # Fused, 8-bit weights could saturate on this CPU.
    as_written.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for form, path in paths.items():
        session = onnxruntime.InferenceSession(path, None if form == "asymmetric" else as_written)
        (actual,) = session.run(["embedding"], {"image": pixels})
        assert 1e-4 < relative_error(actual, expected["embedding"].numpy()) < 0.15
    zero_points = [v for k, v in integer_weights(paths["symmetric"]).items() if "zero_point" in k]
    assert zero_points
    assert not any(values.any() for values in zero_points)


def test_tensorrt_serves_the_symmetric_file(learned_run, tmp_path):
    if reason := unavailable("tensorrt", RuntimeOptions()):
        pytest.skip(reason)
    export(learned_run, tmp_path, Formats(int8=True, tensorrt=True, max_drop=10))
    with fgvc.load(tmp_path, runtime="tensorrt") as classifier:
        assert classifier.runtime.file.path.name == "model.int8-symmetric.onnx"


@pytest.mark.slow
def test_a_paired_graph_stays_in_float(int8_of):
    classifier = fgvc.load(int8_of("pci").folder, runtime="cpu", variant="int8")
    assert classifier.runtimes["pair"].file.precision == "fp32"


def test_a_drop_above_the_budget_is_refused(learned_run, tmp_path, monkeypatch):
    def write_broken(module, outputs, photos, paths):
        module.network.head.weight.copy_(module.network.head.weight.roll(1, 0))
        write_int8(module, outputs, photos, paths)

    monkeypatch.setattr(exporting, "write_int8", write_broken)
    with pytest.raises(fgvc.VerificationError, match=r"loses \d{2,}\.\d points.*--max-drop is 1"):
        export(learned_run, tmp_path / "out", Formats(int8=True))
    assert not list(tmp_path.iterdir())


def test_the_reference_for_an_int8_engine_uses_no_integer_kernel(int8_of, monkeypatch):
    """A file that is not listed for the CPU, as TensorRT's is not, has weights of 8 bits."""
    bundle = int8_of("dcl")
    file = bundle.graph_file("model", "cpu", "int8")
    pixels = probe_images(1, SIZE, SIZE)
    fused = CpuRuntime(file, RuntimeOptions())
    monkeypatch.setattr(type(bundle), "variants", lambda *_: {})
    plain = CpuRuntime(file, RuntimeOptions())
    options = [runtime._all_cores.get_session_options() for runtime in (fused, plain)]
    with pytest.raises(RuntimeError):
        options[0].get_session_config_entry("session.disable_quant_qdq")
    assert options[1].get_session_config_entry("session.disable_quant_qdq") == "1"
    assert relative_error(*(r.run(pixels)["embedding"] for r in (plain, fused))) < 0.05
