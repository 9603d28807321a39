"""A model that takes no time, for measuring only the server's own work.

Its three logits are the colour of the central pixel, so servers' answers can still be compared.
"""

from pathlib import Path

import onnx

from fgvc._support.files import sha256, write_record
from fgvc.bundle import MANIFEST_FILE, Bundle
from fgvc.bundle.manifest import MAIN_GRAPH, SMALL_GRAPH, Graph, Manifest, Variant
from fgvc.images.framing import Preprocessing, Resize

_GRAPH = """
<ir_version: 9, opset_import: ["" : 18]>
free (uint8[batch,{size},{size},3] image) => (float[batch,3] logits)
<int64 centre = {{{centre}}}, float white = {{255}}>
{{
    row = Gather<axis = 1>(image, centre)
    pixel = Gather<axis = 1>(row, centre)
    colour = Cast<to = 1>(pixel)
    logits = Div(colour, white)
}}
"""
# It always finds a far subject, so that a large photo is decoded again for each closer look.
_GLANCE = """
<ir_version: 9, opset_import: ["" : 18]>
free (uint8[batch,{size},{size},3] image) => (float[batch,3] logits, float[batch,3,3] subject)
<int64 centre = {{{centre}}}, float[3,3] map = {{-9, -9, -9, -9, 9, -9, -9, -9, -9}},
 int64[1] axes = {{1}}, float white = {{255}}>
{{
    row = Gather<axis = 1>(image, centre)
    pixel = Gather<axis = 1>(row, centre)
    colour = Cast<to = 1>(pixel)
    logits = Div(colour, white)
    rows = Unsqueeze(logits, axes)
    subject = Add(rows, map)
}}
"""


def stub_bundle(folder: Path, size: int, resize: Resize = "crop") -> Bundle:
    folder.mkdir()
    graphs = {MAIN_GRAPH: _write_graph(folder / f"{MAIN_GRAPH}.onnx", _GRAPH, size)}
    if resize == "zoom":
        graphs[SMALL_GRAPH] = _write_graph(folder / f"{SMALL_GRAPH}.onnx", _GLANCE, size // 2)
    files = {path.name: sha256(path) for path in folder.iterdir()}
    manifest = Manifest(
        method="none",
        backbone="no model",
        weights_sha256=files[f"{MAIN_GRAPH}.onnx"],
        labels=("red", "green", "blue"),
        preprocessing=Preprocessing(size=size, resize=resize),
        graphs=graphs,
        files=files,
    )
    write_record(folder / MANIFEST_FILE, manifest)
    return Bundle.open(folder)


def _write_graph(path: Path, text: str, size: int) -> Graph:
    model = onnx.parser.parse_model(text.format(size=size, centre=size // 2))
    onnx.save(model, path)
    outputs = {
        output.name: tuple(axis.dim_value for axis in output.type.tensor_type.shape.dim[1:])
        for output in model.graph.output
    }
    variant = Variant(name="fp32", file=path.name)
    return Graph(inputs=("image",), outputs=outputs, variants=(variant,), size=size)
