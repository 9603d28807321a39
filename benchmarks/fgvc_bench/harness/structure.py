"""What an ONNX file computes for one image: its operators, shapes, weights and multiply-adds."""

from math import prod
from pathlib import Path
from typing import NamedTuple

import onnx


class Structure(NamedTuple):
    # In order: the operator, its attributes, and the type and shape of each input and output.
    operators: tuple[str, ...]
    weights: int
    macs: int


def structure_of(path: Path) -> Structure:
    model = onnx.load(path)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    for value in model.graph.value_info:
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param == "batch":
                axis.dim_value = 1
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph

    kinds = {weight.name: weight.data_type for weight in graph.initializer}
    shapes = {weight.name: tuple(weight.dims) for weight in graph.initializer}
    for value in (*graph.input, *graph.output, *graph.value_info):
        kinds[value.name] = value.type.tensor_type.elem_type
        shapes[value.name] = tuple(axis.dim_value for axis in value.type.tensor_type.shape.dim)

    def describe(node: onnx.NodeProto) -> str:
        attributes = sorted(map(onnx.helper.printable_attribute, node.attribute))
        tensors = [(kinds.get(name), shapes.get(name)) for name in (*node.input, *node.output)]
        return f"{node.op_type} {attributes} {tensors}"

    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    return Structure(
        operators=tuple(map(describe, graph.node)),
        weights=sum(
            prod(weight.dims) for weight in graph.initializer if weight.data_type in floats
        ),
        macs=sum(_macs(node, shapes) for node in graph.node),
    )


def _macs(node: onnx.NodeProto, shapes: dict[str, tuple[int, ...]]) -> int:
    if node.op_type not in ("Conv", "Gemm", "MatMul"):
        return 0
    first, second, result = shapes[node.input[0]], shapes[node.input[1]], shapes[node.output[0]]
    if node.op_type == "Conv":
        per_value = prod(second[1:])
    else:
        per_value = prod(second) // result[-1] if node.op_type == "Gemm" else first[-1]
    if not per_value * prod(result):
        raise ValueError(f"The shapes at the {node.op_type} '{node.name}' could not be inferred.")
    return per_value * prod(result)
