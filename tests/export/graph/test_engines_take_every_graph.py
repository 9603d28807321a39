"""Every method's graphs, on each family of backbone, go through the GPU engines' own front ends.

No GPU runs here. TensorRT for RTX is NVIDIA's parser and builder, and builds without one: that
proves the graphs and our build calls, not answers or speed. The torch runtime's modules and the
graph with fused attention are computed on the CPU.
"""

import runpy
import sys
from collections import Counter
from functools import cache
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
import torch

from fgvc.bundle.agreement import require_agreement
from fgvc.bundle.probes import probe_images
from fgvc.errors import RuntimeUnavailableError
from fgvc.runtimes.gpu.fusion import fused_model
from fgvc.runtimes.torch.network import Network
from fgvc_export.checks.verification import reference_for
from fgvc_export.graph.int8 import write_int8
from fgvc_export.graph.modules import FromPixels, in_fp16, in_fp32
from fgvc_export.graph.writers import example_inputs, trace, write_onnx
from fgvc_train.methods import METHODS, method_class
from tests.support import FAMILIES, SIZE, build, disturb

PIXELS = [probe_images(3, SIZE, SIZE, seed) for seed in range(2)]
# The baseline ships DCL's graph.
CASES = [
    pytest.param(
        method, family, marks=() if (method, family) == ("dcl", "test_vit") else pytest.mark.slow
    )
    for method in METHODS
    for family in FAMILIES
    if method != "baseline"
]


@pytest.fixture(scope="module")
def graphs_of(tmp_path_factory):
    """Gives each file's path, precision and inputs, and the outputs before any rewriting."""

    @cache
    def write(method, family):
        folder, model, files = tmp_path_factory.mktemp(method), disturb(build(method, family)), []
        graphs = {("image",): model.deploy(), ("image", "partner"): model.deploy_pair()}
        for inputs, graph in filter(lambda item: item[1], graphs.items()):
            plain = FromPixels(model.normalise, graph).eval().requires_grad_(False)
            example = example_inputs(len(inputs), SIZE)
            expected = arrays(plain(*map(torch.from_numpy, PIXELS[: len(inputs)])))
            fp32 = in_fp32(plain, example)
            for precision, module in ("fp32", fp32), ("fp16", in_fp16(fp32)):
                path = folder / f"{inputs[-1]}.{precision}.onnx"
                write_onnx(trace(module, example), inputs, list(expected), path)
                files.append((path, precision, inputs, expected))
            if len(inputs) == 1:
                path = folder / "symmetric.onnx"
                write_int8(fp32, list(expected), PIXELS[0], {"symmetric": path})
                files.append((path, "int8", inputs, expected))
        return files

    return write


@pytest.fixture(scope="module")
def build_engine():
    if sys.platform != "linux":
        pytest.skip("TensorRT for RTX is installed on Linux only")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tensorrt", import_module("tensorrt_rtx"))
        # Not imported, so that no other test finds the module bound to this library.
        function = runpy.run_module("fgvc.runtimes.tensorrt")["build_engine"]
    return lambda path, inputs: function(path, inputs, (SIZE, SIZE, 3), 32)


def arrays(outputs):
    return {name: values.numpy() for name, values in outputs.items()}


def rerun_for(method, family):
    """What follows a zoom is compared at equal regions, as in export."""
    photos = SimpleNamespace(pixels=PIXELS[0], labels=None)
    return reference_for(disturb(build(method, family)), "model", photos).rerun


@pytest.mark.parametrize(("method", "family"), CASES)
def test_tensorrt_builds_an_engine_in_every_precision(method, family, graphs_of, build_engine):
    files = graphs_of(method, family)
    assert {precision for _, precision, _, _ in files} == {"fp32", "fp16", "int8"}
    for path, _, inputs, _ in files:
        assert len(build_engine(path, inputs)) > 50_000
        # Any other name for it would build too, and sample the nearest pixel without a word.
        samplers = [node for node in onnx.load(path).graph.node if node.op_type == "GridSample"]
        assert all(onnx.helper.get_node_attr_value(n, "mode") == b"bilinear" for n in samplers)


def test_tensorrt_refuses_the_cpus_int8_file(build_engine, tmp_path):
    model = disturb(build("baseline"))
    module = in_fp32(FromPixels(model.normalise, model.deploy()), example_inputs(1, SIZE))
    outputs = list(module(*example_inputs(1, SIZE)))
    write_int8(module, outputs, PIXELS[0], {"asymmetric": tmp_path / "cpu.onnx"})
    with pytest.raises(RuntimeUnavailableError, match=r"TensorRT cannot read .*uantize"):
        build_engine(tmp_path / "cpu.onnx", ["image"])


@pytest.mark.parametrize(("method", "family"), CASES)
def test_the_torch_runtimes_modules_equal_the_model(method, family, graphs_of):
    rerun = rerun_for(method, family)
    for path, precision, inputs, expected in graphs_of(method, family):
        if precision == "int8":
            continue
        network = Network(path, torch.device("cpu"))
        for count in 3, 1:
            images = (torch.from_numpy(pixels[:count]) for pixels in PIXELS[: len(inputs)])
            actual = arrays(network.module_for(count)(*images))
            wanted = {name: values[:count] for name, values in expected.items()}
            require_agreement(
                wanted, actual, precision, f"{path.name}: {{}}", rerun, method_class(method).choices
            )


@pytest.mark.parametrize(("method", "family"), [c for c in CASES if c.values[1] == "test_vit"])
def test_a_vits_attention_is_fused_in_every_block_with_equal_results(
    method, family, graphs_of, caplog
):
    for path, precision, inputs, expected in graphs_of(method, family):
        if precision == "int8":
            continue
        blocks = sum(node.op_type == "Erf" for node in onnx.load(path).graph.node)
        model = fused_model(path)
        operators = Counter(node.op_type for node in model.graph)
        assert operators["Attention"] == operators["Gelu"] == blocks >= 6
        assert "cannot be fused" not in caplog.text
        session = onnxruntime.InferenceSession(onnx_ir.to_proto(model).SerializeToString())
        outputs = session.run(list(expected), dict(zip(inputs, PIXELS, strict=False)))
        actual = dict(zip(expected, outputs, strict=True))
        require_agreement(
            expected,
            actual,
            precision,
            "{}",
            rerun_for(method, family),
            method_class(method).choices,
        )


def test_attention_in_another_form_is_named_as_slow(tmp_path, caplog):
    """As timm writes it, and as earlier releases exported it."""
    model, example = build("dcl", "test_vit"), example_inputs(1, SIZE)
    plain = FromPixels(model.normalise, model.deploy()).eval()
    write_onnx(trace(plain, example), ["image"], list(plain(*example)), tmp_path / "model.onnx")
    fused_model(tmp_path / "model.onnx")
    assert "export the run again" in caplog.text


def test_a_vit_has_no_arithmetic_on_shapes(graphs_of):
    for path, *_ in graphs_of("dcl", "test_vit"):
        assert "Shape" not in {node.op_type for node in onnx.load(path).graph.node}


def test_a_vits_int8_graph_for_tensorrt_computes_the_rest_in_fp16(graphs_of):
    (path,) = (
        path for path, precision, _, _ in graphs_of("dcl", "test_vit") if precision == "int8"
    )
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    graph = onnx.shape_inference.infer_shapes(model).graph
    kinds = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    for operator in "LayerNormalization", "Erf", "Split", "DequantizeLinear":
        found = {kinds[node.output[0]] for node in graph.node if node.op_type == operator}
        assert found == {onnx.TensorProto.FLOAT16}, operator
    scales = [onnx.numpy_helper.to_array(t) for t in graph.initializer if t.name.endswith("_scale")]
    assert all(0 < np.min(scale) <= np.max(scale) < 1 for scale in scales)
