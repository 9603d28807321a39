"""Static INT8 quantisation of a graph's backbones, as standard Q/DQ operators.

Heads, gates, zooms and searches stay in float, and so does a backbone that its method spares. In
the symmetric form, which is TensorRT's, the
backbones' other layers are in FP16.
"""

import logging
from ast import literal_eval
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnxruntime.quantization import QuantType, quantize_static

from fgvc.errors import FgvcError
from fgvc.images.colour import Pixels
from fgvc.runtimes import Int8Form
from fgvc_export.graph.linear_layers import balance, round_weights
from fgvc_export.graph.modules import FromPixels, in_fp16, reducible_backbones
from fgvc_export.graph.rounding import round_filters
from fgvc_export.graph.stems import NormaliseRows, widen_stems
from fgvc_export.graph.writers import example_inputs, to_onnx, to_proto, trace

CALIBRATION_PHOTOS = 64
# A range is the mean over batches of this size of their extremes, so one odd photo cannot widen it.
_BATCH = 8
# It only adds to opset 18, and GridSample keeps the name of its mode.
_OPSET_WITH_FP16_SCALES = 19
_AVERAGED = {"CalibMovingAverage": True}

_FORMS: dict[Int8Form, dict[str, Any]] = {
    # Without VNNI, x86 adds two products in 16 bits. With 7-bit weights those cannot saturate, so
    # one file gives the same answers on every CPU.
    "asymmetric": {
        "activation_type": QuantType.QUInt8,
        "reduce_range": True,
        "extra_options": {**_AVERAGED, "OpTypesToExcludeOutputQuantization": ["MatMul"]},
    },
    # No zero points and no INT32 biases. TensorRT fuses what follows a layer only if it is float.
    "symmetric": {
        "activation_type": QuantType.QInt8,
        "extra_options": {
            **_AVERAGED,
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "AddQDQPairToWeight": True,
            "OpTypesToExcludeOutputQuantization": ["Conv", "MatMul"],
        },
    },
}


def write_int8(
    fp32: FromPixels, outputs: list[str], photos: Pixels, paths: Mapping[Int8Form, Path]
) -> None:
    """`paths` gives a file for each form that is wanted."""
    for form, path in paths.items():
        steps = 64 if _FORMS[form].get("reduce_range") else 127
        module, scopes = _prepared(fp32, photos, steps)
        # TensorRT computes each layer in the type that the file gives it.
        source = in_fp16(module) if form == "symmetric" else module
        model = to_onnx(trace(source, example_inputs(1, photos.shape[1])), ["image"], outputs)
        in_backbones = {
            node.name
            for node in model.graph
            for scope in literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
            if scope.startswith(scopes)
        }
        proto = to_proto(model)
        layers = _layers(proto.graph, in_backbones)
        if not layers:  # The quantiser would take an empty list for all.
            raise FgvcError("No layer of this model can be quantised. Export it without --int8.")
        _round_filters(proto.graph, layers, steps)
        if form == "symmetric":
            proto.opset_import[0].version = _OPSET_WITH_FP16_SCALES
        onnx.save(proto, path)
        joints = _joints(proto.graph, layers) if form == "asymmetric" else []
        _quantise(path, layers + joints, photos, form)
        if form == "symmetric":
            _rescale_weights(path)


def _prepared(fp32: FromPixels, photos: Pixels, steps: int) -> tuple[FromPixels, tuple[str, ...]]:
    """A copy that is ready to be quantised, and the names of the backbones in it that will be."""
    module = deepcopy(fp32)
    module.normalise = NormaliseRows(module.normalise, photos.shape[1])
    reducible = [backbone for backbone in reducible_backbones(module) if backbone.quantisable]
    for backbone in reducible:
        widen_stems(backbone)

    def run() -> None:
        for batch in torch.from_numpy(photos[:CALIBRATION_PHOTOS]).split(_BATCH):
            module(batch)

    balance(reducible, run)
    round_weights(reducible, run, steps)
    parts = module.named_modules(remove_duplicate=False)
    return module, tuple(f"{name}." for name, part in parts if part in reducible)


def _layers(graph: onnx.GraphProto, names: set[str | None]) -> list[onnx.NodeProto]:
    """Depthwise convolutions and attention are cheap, and their inputs have the widest ranges."""
    weights = {weight.name: weight for weight in graph.initializer}
    return [
        node
        for node in graph.node
        if node.name in names
        and node.op_type in ("Conv", "MatMul")
        and node.input[1] in weights
        and weights[node.input[1]].dims[1] > 1
    ]


def _round_filters(graph: onnx.GraphProto, layers: list[onnx.NodeProto], steps: int) -> None:
    """Onto the quantiser's own grid, where its plain rounding leaves them as they are.

    Those of linear layers are on it already.
    """
    operators = {node.input[1]: node.op_type for node in layers}
    for weight in graph.initializer:
        if weight.name in operators:
            values = numpy_helper.to_array(weight)
            kind = values.dtype
            if operators[weight.name] == "MatMul":  # [in, out]
                values = round_filters(values.T, steps).T
            else:
                values = round_filters(values, steps)
            weight.CopyFrom(numpy_helper.from_array(values.astype(kind), weight.name))


def _rescale_weights(path: Path) -> None:
    """Where a scale would be subnormal in FP16, the quantiser writes 1, which erases the filter."""
    model = onnx.load(path)
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear" and node.input[0] in constants:
            weight, scale = (constants[name] for name in node.input[:2])
            axis = onnx.helper.get_node_attr_value(node, "axis")
            filters = np.moveaxis(numpy_helper.to_array(weight), axis, 0)
            exact = np.abs(filters, dtype=np.float32).reshape(len(filters), -1).max(1) / 127
            steps = exact.astype(np.float16)
            steps = np.where(steps > exact, steps, np.nextafter(steps, np.float16(np.inf)))
            scale.CopyFrom(numpy_helper.from_array(steps, scale.name))
    onnx.save(model, path)


def _joints(graph: onnx.GraphProto, layers: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """What joins a ResNet's convolutions. In float, each would convert a whole map twice."""
    integers = {node.output[0] for node in layers if node.op_type == "Conv"}
    joints = []
    for node in graph.node:
        if node.op_type in ("Relu", "MaxPool", "Add") and integers.issuperset(node.input):
            joints.append(node)
            integers.add(node.output[0])
    return joints


def _quantise(path: Path, nodes: list[onnx.NodeProto], photos: Pixels, form: Int8Form) -> None:
    starts = range(0, min(len(photos), CALIBRATION_PHOTOS), _BATCH)
    batches = ({"image": photos[start : start + _BATCH]} for start in starts)
    with without_advice():
        quantize_static(
            path,
            path,
            SimpleNamespace(get_next=lambda: next(batches, None)),
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            per_channel=True,
            **_FORMS[form],
        )


@contextmanager
def without_advice() -> Iterator[None]:
    """The quantiser asks every caller to fold and infer shapes first, which export has done."""

    def keep(record: logging.LogRecord) -> bool:
        return "pre-processing" not in record.getMessage()

    logging.root.addFilter(keep)
    try:
        yield
    finally:
        logging.root.removeFilter(keep)
