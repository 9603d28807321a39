"""Every exported graph keeps within TensorRT's documented limits. No engine is built here."""

import onnx
import pytest

from fgvc_export.exporting import Formats, export
from fgvc_train.methods import METHODS
from fgvc_train.training import train
from tests.export.tensorrt_limits import faults
from tests.support import BACKBONE, FAMILIES, tiny_request


def faults_in(bundle):
    paths = sorted(bundle.folder.glob("*.onnx"))
    assert len(paths) >= 2
    return [f"{path.name}: {fault}" for path in paths for fault in faults(onnx.load(path))]


@pytest.mark.parametrize("method", METHODS)
def test_every_file_of_a_method_suits_tensorrt(method, bundle_of):
    assert faults_in(bundle_of(method)) == []


@pytest.mark.parametrize("backbone", [name for name in FAMILIES if name != BACKBONE])
def test_the_other_backbone_families_suit_tensorrt(backbone, birds, tmp_path):
    request = tiny_request(
        "baseline", birds, tmp_path / "run", backbone=backbone, changes={"epochs": 1}
    )
    assert faults_in(export(train(request), tmp_path / "bundle", Formats(fp16=True))) == []


def planted(nodes, opset=18):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": {opset}]>
        planted (
            uint8[N,8,8,3] image, float[N,3,8,8] x, float16[N,3,8,8] h, float[N,4,4,2] grid,
            float[N,3,8,8,8] volume, float[N,4,4,4,3] grid3, float[N,5000] scores,
            int64[4,4] counts, int64[1] given, bool flag
        ) => (float[N,3,8,8] same)
        <
            int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] most = {{3839}},
            int64[1] many = {{3840}}, float[4] twice = {{1, 1, 2, 2}}, float[2] off_on = {{0, 1}}
        >
        {{ same = Identity(x) {nodes} }}
    """)


def test_what_lies_just_within_the_limits_passes():
    model = planted("""
        pixels = Cast<to=10>(image)
        sampled = GridSample<mode="bilinear", padding_mode="border">(x, grid)
        larger = Resize<mode="linear", antialias=0>(x, "", twice)
        top, places = TopK(scores, most)
        batch = Shape<end=1>(x)
        rows = Slice(scores, zero, batch)
        squeezed = Squeeze(given, zero)
        pooled = MaxPool<kernel_shape=[2,2], dilations=[1,1]>(x)
    """)
    assert faults(model) == []


@pytest.mark.parametrize("opset", [17, 20])
def test_another_opset_is_a_fault(opset):
    assert faults(planted("", opset)) == [f"the opsets are {{'': {opset}}}, not 18 or 19"]


@pytest.mark.parametrize(
    ("nodes", "fault"),
    [
        ("y = NonZero(x)", "NonZero is not supported"),
        ("y = Det(x)", "Det is not supported"),
        (
            """y = If<then_branch = a () => (float[N,3,8,8] p) { p = Relu(x) },
                      else_branch = b () => (float[N,3,8,8] q) { q = Neg(x) }>(flag)""",
            "If is not supported",
        ),
        (
            """y = Loop<body = a (int64 i, bool go) => (bool on, int64 step) {
                on = Identity(go) step = Identity(i) }>("", flag)""",
            "Loop is not supported",
        ),
        ('y = GridSample<mode="linear">(x, grid)', "GridSample has mode=linear"),
        ('y = GridSample<padding_mode="wrap">(x, grid)', "GridSample has padding_mode=wrap"),
        ("y = GridSample(volume, grid3)", "GridSample has an input of rank 5"),
        ('y = Resize<mode="linear", antialias=1>(x, "", twice)', "Resize has antialias=1"),
        ('y = Resize<mode="cubic">(x, "", twice)', "Resize has mode=cubic"),
        ("y = Transpose<perm=[0,3,1,2]>(image)", "Transpose cannot take UINT8"),
        ("y = Shape(image)", "Shape cannot take UINT8"),
        ("y = Cast<to=6>(image)", "Cast turns uint8 into INT32"),
        ("y = Cast<to=2>(x)", "Cast makes uint8"),
        ("y = Cast<to=11>(x)", "'y' is float64"),
        ("y = MatMul(counts, counts)", "MatMul cannot take INT64"),
        ("y = Clip(counts)", "Clip cannot take INT64"),
        ("y = Add(x, h)", "Add has inputs of unequal types"),
        ("y = Concat<axis=1>(x, x, h)", "Concat has inputs of unequal types"),
        ("y = Pow(x, one)", "Pow has inputs of unequal types"),
        ("y = GridSample(h, grid)", "GridSample has inputs of unequal types"),
        ("end = Add(given, one) y = Slice(x, zero, end)", "Slice has bounds computed from values"),
        ("y = ConstantOfShape(given)", "ConstantOfShape has bounds computed from values"),
        ("y = Squeeze(x)", "Squeeze has no axes"),
        ("y = ReduceSum(x, given)", "ReduceSum needs a constant second input"),
        ("y = OneHot(counts, given, off_on)", "OneHot needs a constant second input"),
        ("y, places = TopK(scores, given)", "TopK needs a constant second input"),
        ("y, places = TopK(scores, many)", "TopK has a K of 3840 or more"),
        ("y, places = TopK<sorted=0>(scores, one)", "TopK has sorted=0"),
        ("y, places = MaxPool<kernel_shape=[2,2]>(x)", "MaxPool has more than one output"),
        ("y = MaxPool<kernel_shape=[2,2], dilations=[1,2]>(x)", "MaxPool has dilations=[1, 2]"),
    ],
)
def test_each_rule_can_fail(nodes, fault):
    found = faults(planted(nodes))
    assert any(line.startswith(fault) for line in found), found
