"""A model that takes no time, for measuring only the server's own work.

Its three logits are the colour of the central pixel, so servers' answers can still be compared.
"""

from pathlib import Path

import onnx

from fgvc._support.files import sha256, write_record
from fgvc.bundle import MANIFEST_FILE, Bundle
from fgvc.bundle.manifest import MAIN_GRAPH, Graph, Manifest, Variant
from fgvc.images.framing import Preprocessing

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


def stub_bundle(folder: Path, size: int) -> Bundle:
    folder.mkdir()
    path = folder / "model.onnx"
    onnx.save(onnx.parser.parse_model(_GRAPH.format(size=size, centre=size // 2)), path)
    variant = Variant(name="fp32", file=path.name)
    graph = Graph(inputs=("image",), outputs={"logits": (3,)}, variants=(variant,), size=size)
    manifest = Manifest(
        method="none",
        backbone="no model",
        weights_sha256=sha256(path),
        labels=("red", "green", "blue"),
        preprocessing=Preprocessing(size=size),
        graphs={MAIN_GRAPH: graph},
        files={path.name: sha256(path)},
    )
    write_record(folder / MANIFEST_FILE, manifest)
    return Bundle.open(folder)
