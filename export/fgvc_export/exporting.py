"""From a run to a bundle."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from torch import nn

from fgvc.bundle import MANIFEST_FILE, Bundle
from fgvc.files import sha256, write_record
from fgvc.manifest import MAIN_GRAPH, PAIR_GRAPH, DroppedPart, Graph, Manifest, Variant
from fgvc.runtimes import require_runtime
from fgvc.runtimes.base import RuntimeOptions
from fgvc_export.heldout import held_out_photos, reference_for
from fgvc_export.modules import FromPixels, in_fp16, in_fp32
from fgvc_export.staging import earlier_export, staged
from fgvc_export.verification import verify_graph
from fgvc_export.writers import example_inputs, trace, write_onnx, write_program
from fgvc_train.methods.base import Method
from fgvc_train.run import Run

logger = logging.getLogger(__name__)

_ONNX_RUNTIMES = ("tensorrt", "cuda", "cpu")


@dataclass(frozen=True)
class Formats:
    """What to write besides the FP32 graph."""

    fp16: bool = False
    torch: bool = False
    tensorrt: bool = False


class _Source(NamedTuple):
    inputs: tuple[str, ...]
    deployed: nn.Module


def export(run: Run, out: Path, formats: Formats, data: Path | None = None) -> Bundle:
    """Write a verified bundle to `out`, or raise and leave `out` as it was."""
    if formats.tensorrt:
        require_runtime("tensorrt", RuntimeOptions())
    model, weights_sha256 = run.load_model(), sha256(run.weights_file)
    if earlier := earlier_export(out, weights_sha256):
        formats = _including(earlier, formats)
    held_out = held_out_photos(run, data)
    sources = _sources(model)
    dropped = dropped_parts(model)
    described = [f"{part.name} ({part.weights:,} weights)" for part in dropped]
    logger.info("Dropped, as only training needs them: %s.", ", ".join(described) or "nothing")

    with staged(out) as folder:
        graphs = {
            name: _write_graph(folder, name, model, source, formats)
            for name, source in sources.items()
        }
        manifest = Manifest(
            method=run.config.method,
            backbone=run.config.backbone,
            weights_sha256=weights_sha256,
            labels=run.config.labels,
            regions=model.regions,
            preprocessing=run.config.preprocessing,
            graphs=graphs,
            files={path.name: sha256(path) for path in sorted(folder.iterdir())},
            dropped=dropped,
        )
        bundle = Bundle(folder, manifest)
        records = [
            record
            for name in graphs
            for record in verify_graph(
                bundle, name, *reference_for(model, name, held_out), formats.tensorrt
            )
        ]
        write_record(
            folder / MANIFEST_FILE, manifest.model_copy(update={"verifications": tuple(records)})
        )
    return Bundle.open(out)


def dropped_parts(model: Method) -> tuple[DroppedPart, ...]:
    return tuple(
        DroppedPart(
            name=description,
            weights=sum(weight.numel() for weight in model.get_submodule(attribute).parameters()),
        )
        for attribute, description in model.training_only.items()
    )


def _including(earlier: Manifest, formats: Formats) -> Formats:
    """Exporting the same run again adds to its bundle."""
    return replace(
        formats,
        fp16=formats.fp16 or f"{MAIN_GRAPH}.fp16.onnx" in earlier.files,
        torch=formats.torch or f"{MAIN_GRAPH}.pt2" in earlier.files,
    )


def _sources(model: Method) -> dict[str, _Source]:
    sources = {MAIN_GRAPH: _Source(("image",), model.deploy())}
    if paired := model.deploy_pair():
        sources[PAIR_GRAPH] = _Source(("image", "partner"), paired)
    return sources


def _write_graph(
    folder: Path, name: str, model: Method, source: _Source, formats: Formats
) -> Graph:
    example = example_inputs(len(source.inputs), model.config.size)
    fp32 = in_fp32(FromPixels(model.normalise, source.deployed), example)
    outputs = {output: tuple(values.shape[1:]) for output, values in fp32(*example).items()}
    variants: list[Variant] = []

    def add(variant: Variant) -> Path:
        logger.info("Writing %s", variant.file)
        variants.append(variant)
        return folder / variant.file

    path = add(Variant(name="fp32", file=f"{name}.onnx", runtimes=_ONNX_RUNTIMES))
    write_onnx(trace(fp32, example), source.inputs, list(outputs), path)
    if formats.fp16 or formats.torch:
        program = trace(in_fp16(fp32), example)
        if formats.torch:
            write_program(
                program, add(Variant(name="fp16", file=f"{name}.pt2", runtimes=("torch",)))
            )
        if formats.fp16:
            path = add(Variant(name="fp16", file=f"{name}.fp16.onnx", runtimes=_ONNX_RUNTIMES))
            write_onnx(program, source.inputs, list(outputs), path)
    return Graph(inputs=source.inputs, outputs=outputs, variants=tuple(variants))
