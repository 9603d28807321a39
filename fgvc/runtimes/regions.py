"""A graph on the CPU that looks at given regions, as the reference for a runtime that chose them.

The file stays as it is shipped. In memory, the grids at which it samples its regions become inputs.
"""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from google.protobuf import (  # type: ignore[import-untyped]
    descriptor_pb2,
    descriptor_pool,
    message_factory,
    text_format,
)
from numpy.typing import NDArray
from onnxruntime import InferenceSession

from fgvc.bundle import GraphFile
from fgvc.bundle.agreement import Outputs
from fgvc.images.colour import Pixels
from fgvc.runtimes.cpu import session_options

# The fields of onnx.proto that are edited; protobuf keeps the others as they are. It comes with
# ONNX Runtime, whereas a machine that serves on the CPU has no onnx package.
_SCHEMA = """
name: "edited.proto"
message_type { name: "Model" field { name: "graph" number: 7 type_name: "Graph" } }
message_type {
  name: "Graph"
  field { name: "node" number: 1 label: LABEL_REPEATED type_name: "Node" }
  field { name: "input" number: 11 label: LABEL_REPEATED type_name: "Value" }
}
message_type {
  name: "Node"
  field { name: "input" number: 1 label: LABEL_REPEATED type: TYPE_STRING }
  field { name: "op_type" number: 4 type: TYPE_STRING }
}
message_type {
  name: "Value"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "type" number: 2 type: TYPE_BYTES }
}
"""
_FLOAT_TENSOR = b"\x0a\x02\x08\x01"  # TypeProto { tensor_type { elem_type: FLOAT } }


class GraphAtRegions:
    """For a graph with `zooms`. It is opened on the first call, which most checks never make."""

    def __init__(self, file: GraphFile) -> None:
        self._file = file

    def run(self, inputs: Sequence[Pixels], regions: Outputs) -> Outputs:
        graph, side = self._file.graph, self._file.graph.size // 2
        steps = (np.arange(side) + 0.5) / side - 0.5
        cells = steps + 1j * steps[:, None]  # [side,side]: each pixel's centre, as x + iy
        if graph.zooms == "posed":
            points = [_turned(regions["poses"].astype(np.float64), cells)]
        else:
            points = _nested(regions["boxes"].astype(np.float64), cells)
        grids = ((2 * np.stack([p.real, p.imag], -1) - 1).astype(np.float32) for p in points)
        feed = dict(zip((*graph.inputs, *self._grids), (*inputs, *grids), strict=True))
        return dict(zip(graph.outputs, self._session.run(list(graph.outputs), feed), strict=True))

    @property
    def _grids(self) -> list[str]:
        graph = self._file.graph
        count = 1 if graph.zooms == "posed" else graph.outputs["boxes"][0]
        return [f"given_grid_{number}" for number in range(count)]

    @cached_property
    def _session(self) -> InferenceSession:
        model = _model_class().FromString(self._file.path.read_bytes())
        # Any before these belong to a search, which goes on making its own choice.
        samplers = [node for node in model.graph.node if node.op_type == "GridSample"]
        for node, name in zip(samplers[-len(self._grids) :], self._grids, strict=True):
            node.input[1] = name
            model.graph.input.add(name=name, type=_FLOAT_TENSOR)
        settings = session_options()
        # Integer kernels could saturate on the 8-bit weights of TensorRT's INT8.
        settings.add_session_config_entry("session.disable_quant_qdq", "1")
        return InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])


def _turned(poses: NDArray[np.float64], cells: NDArray[Any]) -> NDArray[Any]:
    """[N,R,side*side]: all parts are cut from the image at once."""
    x, y, side, angle = np.split(poses, 4, axis=-1)
    return np.asarray(x + 1j * y + side * np.exp(1j * angle) * cells.ravel())


def _nested(boxes: NDArray[np.float64], cells: NDArray[Any]) -> list[NDArray[Any]]:
    """[N,side,side] for each square, in 0..1 over the zoom before it."""
    points, corner, width = [], np.zeros(1, complex), np.ones(1)
    for x1, y1, x2, y2 in boxes.transpose(1, 2, 0)[..., None, None]:
        centre = (x1 + x2 + 1j * (y1 + y2)) / 2
        points.append((centre + (x2 - x1) * cells - corner) / width)
        corner, width = x1 + 1j * y1, np.maximum(x2 - x1, 1e-6)
    return points


@cache
def _model_class() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
