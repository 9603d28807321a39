"""Tracing a module, and writing it as ONNX."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnx_ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass
from torch import Tensor, nn
from torch.export import ExportedProgram

from fgvc.errors import FgvcError

# From opset 20 on, TensorRT reads a bilinear GridSample as nearest-neighbour, without a word.
OPSET = 18


def example_inputs(count: int, size: int) -> tuple[Tensor, ...]:
    """Batches of 2, because tracing takes a size of 1 for a constant."""
    return tuple(torch.randint(256, (2, size, size, 3), dtype=torch.uint8) for _ in range(count))


def trace(module: nn.Module, example: tuple[Tensor, ...]) -> ExportedProgram:
    batch = {0: torch.export.Dim("batch", min=1)}
    with _quietly():
        return torch.export.export(module, example, dynamic_shapes=((batch,) * len(example),))


def write_onnx(
    program: ExportedProgram, inputs: Sequence[str], outputs: Sequence[str], path: Path
) -> None:
    onnx.save(to_proto(to_onnx(program, inputs, outputs)), path)


def to_onnx(
    program: ExportedProgram, inputs: Sequence[str], outputs: Sequence[str]
) -> onnx_ir.Model:
    """Its nodes still say which modules they come from."""
    with _quietly():
        exported = torch.onnx.export(
            program,
            input_names=inputs,
            output_names=outputs,
            opset_version=OPSET,
            verbose=False,
        )
    assert exported is not None  # None comes only from the TorchScript exporter.
    NameFixPass()(exported.model)  # An inner value may have the name that an output was given.
    return exported.model


def to_proto(model: onnx_ir.Model) -> onnx.ModelProto:
    """As it is shipped, without the exporter's notes."""
    ClearMetadataAndDocStringPass()(model)
    proto = onnx_ir.to_proto(model)
    _tidy(proto.graph)
    _cast_first(proto.graph)
    # The exporter keeps its own opset, silently, when it cannot convert to the one asked for.
    opsets = {entry.domain: entry.version for entry in proto.opset_import}
    if opsets != {"": OPSET}:
        raise FgvcError(
            f"torch {torch.__version__} exported the operator sets {opsets} instead of standard "
            f"opset {OPSET}. Use another backbone, or upgrade torch and onnxscript."
        )
    return proto


def _tidy(graph: onnx.GraphProto) -> None:
    """Call the batch axis "batch", and drop the notes that the exporter leaves on values."""
    traced = graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for value in (*graph.input, *graph.output, *graph.value_info):
        del value.metadata_props[:]
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param:
                axis.dim_param = axis.dim_param.replace(traced, "batch")
    for weight in graph.initializer:
        del weight.metadata_props[:]


def _cast_first(graph: onnx.GraphProto) -> None:
    """TensorRT documents uint8 for Cast alone, and some networks also read their input's shape."""
    for image in graph.input:
        readers = [node for node in graph.node if image.name in node.input]
        shapes = [node for node in readers if node.op_type == "Shape"]
        if shapes and image.type.tensor_type.elem_type == onnx.TensorProto.UINT8:
            cast = next(node for node in readers if node.op_type == "Cast")
            for node in shapes:
                node.input[0] = cast.output[0]
            graph.node.remove(cast)
            graph.node.insert(0, cast)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of their own internals. What matters is checked on the file itself."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
