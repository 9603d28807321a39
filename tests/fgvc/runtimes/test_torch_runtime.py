"""The parts of the torch runtime that a CPU can run."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from fgvc.bundle.probes import probe_images
from fgvc.errors import RuntimeUnavailableError
from fgvc.runtimes.torch import operators
from fgvc.runtimes.torch.network import Network, compiled
from fgvc_export.graph.modules import FromPixels, in_fp32
from fgvc_export.graph.writers import example_inputs, trace, write_onnx
from tests.support import SIZE, build, disturb

CPU = torch.device("cpu")
IMAGES = torch.from_numpy(probe_images(2, SIZE, SIZE))


def graph_of(nodes, folder):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        g (uint8[batch,7,7,3] image) => (float[] y)
        <
            int64[1] one = {{1}}, int64[1] last = {{-1}}, int64[2] both = {{-1, 1}},
            int64[1] far = {{9223372036854775807}}, int64[1] two = {{2}}, int64[2] keep = {{0, -1}},
            int64[8] pads = {{0, 0, 1, 2, 0, 0, 3, 0}}, float half = {{0.5}}, float nine = {{9}},
            float[1,3,2,2] w = {{1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3}}
        >
        {{ f = Cast<to=1>(image) t = Transpose<perm=[0,3,1,2]>(f) x = Div(t, nine) {nodes} }}
    """)
    onnx.save(model, folder / "graph.onnx")
    return folder / "graph.onnx"


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Conv<pads=[0,1,1,0], strides=[2,1]>(x, w)",
        "n = Neg(x) y = MaxPool<kernel_shape=[3,3], pads=[0,0,1,1], strides=[2,2]>(n)",
        "y = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)",
        "y = Pad(x, pads, half)",
        'y = Clip(x, "", nine)',
        "y = Slice(x, one, far, last, two)",
        "y = Gather<axis=-2>(x, both)",
        "y = Unsqueeze(x, both)",
        "y = Reshape(x, keep)",
        "y = Flatten<axis=2>(x)",
        "y = ReduceL2<keepdims=0>(x, both)",
        "a, y = Split<axis=2, num_outputs=2>(x)",
        "s = Shape<start=-1>(x) h = Div(s, two) y = Slice(x, one, h, last)",
        "c = Greater(x, nine) l = LeakyRelu(x) y = Where(c, l, half)",
        "a = Min(x, nine) b = Max(a, half) c = Reciprocal(b) y = Exp(c)",
    ],
)
def test_an_operator_equals_onnx_runtimes(nodes, tmp_path):
    path, pixels = graph_of(nodes, tmp_path), probe_images(2, 7, 7)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"image": pixels})
    actual = Network(path, CPU).module_for(2)(torch.from_numpy(pixels))["y"]
    np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-5, strict=True)


def test_an_unknown_operator_is_named(tmp_path):
    with pytest.raises(RuntimeUnavailableError, match="lacks the operator Det"):
        Network(graph_of("y = Det(x)", tmp_path), CPU)


def test_a_module_does_no_work_on_the_host_and_shares_its_weights(bundle_of):
    """The meta device has no values, so a step that read one would fail, as in a capture."""
    network = Network(bundle_of("deeplac").folder / "model.fp16.onnx", torch.device("meta"))
    modules = [network.module_for(size) for size in (1, 2)]
    assert modules[1](IMAGES.to("meta"))["logits"].shape == (2, 3)
    assert all(tensor.is_meta for tensor in modules[1].buffers())
    small, large = ({id(t) for t in m.buffers() if t.dtype == torch.float16} for m in modules)
    assert small == large != set()


def test_cudnn_gets_each_convolution_with_its_shortcut(bundle_of, monkeypatch):
    """cuDNN's two fused operators are stand-ins here, so this checks their arguments alone."""
    calls = []

    def fused(x, weight, shortcut, alpha, *rest):
        calls.append(alpha)
        return (torch.conv2d(x, weight, *rest) + alpha * shortcut).relu()

    module = Network(bundle_of("dcl").folder / "model.onnx", CPU).module_for(2)
    before = module(IMAGES)
    monkeypatch.setattr(operators, "suits_cudnn", lambda _, groups: groups == 1)
    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", fused)
    monkeypatch.setattr(
        torch, "cudnn_convolution_relu", lambda x, w, *rest: fused(x, w, 0, 0, *rest)
    )
    torch.testing.assert_close(module(IMAGES), before)
    assert set(calls) == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize(("method", "backbone"), [("dcl", "test_vit"), ("deeplac", "test_resnet")])
def test_inductor_compiles_a_module_whole(method, backbone, tmp_path):
    """For the CPU. On a GPU the tracing is the same, and the kernels are others."""
    model, example = disturb(build(method, backbone)), example_inputs(1, SIZE)
    plain = in_fp32(FromPixels(model.normalise, model.deploy()), example)
    write_onnx(trace(plain, example), ["image"], list(plain(*example)), tmp_path / "model.onnx")
    module = Network(tmp_path / "model.onnx", CPU).module_for(2)
    torch.testing.assert_close(compiled(module)(IMAGES), plain(IMAGES), atol=1e-3, rtol=1e-3)
