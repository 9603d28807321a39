"""From a run to a bundle."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import nn

from fgvc.bundle import MANIFEST_FILE, Bundle
from fgvc.cascade import shrink
from fgvc.colour import Pixels
from fgvc.files import sha256, write_record
from fgvc.manifest import (
    MAIN_GRAPH,
    PAIR_GRAPH,
    SMALL_GRAPH,
    DroppedPart,
    Graph,
    Manifest,
    Variant,
    Verification,
    is_quantised,
)
from fgvc.runtimes import require_runtime, unavailable
from fgvc.runtimes.base import RuntimeOptions
from fgvc_export.budget import judged
from fgvc_export.calibration import calibrated, obstacle
from fgvc_export.heldout import held_out_photos, held_out_views
from fgvc_export.int8 import write_int8
from fgvc_export.modules import FromPixels, in_fp16, in_fp32
from fgvc_export.staging import earlier_export, staged
from fgvc_export.trained_on import write_trained_on
from fgvc_export.verification import reference_for, verify_graph, verify_on_openvino
from fgvc_export.writers import example_inputs, trace, write_onnx
from fgvc_train.errors import DataError
from fgvc_train.first_stage import load_first_stage
from fgvc_train.methods.base import Method
from fgvc_train.run import Run

logger = logging.getLogger(__name__)

DEFAULT_MAX_DROP = 1.0
_INT8_FILES = {"cpu": "{}.int8.onnx", "tensorrt": "{}.int8-symmetric.onnx"}


@dataclass(frozen=True)
class Formats:
    """What to write besides the FP32 graph."""

    fp16: bool = False
    torch: bool = False  # FP16, checked on the torch runtime even without a GPU
    tensorrt: bool = False
    int8: bool = False
    cascade: bool = False
    # The points of top-1 accuracy that those two may cost together.
    max_drop: float | None = None


class _Source(NamedTuple):
    model: Method
    deployed: nn.Module
    inputs: tuple[str, ...] = ("image",)


def export(run: Run, out: Path, formats: Formats, data: Path | None = None) -> Bundle:
    """Write a verified bundle to `out`, or raise and leave `out` as it was."""
    model, weights_sha256 = run.load_model(), sha256(run.weights_file)
    if earlier := earlier_export(out, weights_sha256):
        formats = _including(earlier, formats)
    if formats.tensorrt:
        require_runtime("tensorrt", RuntimeOptions())
    own = run.photos()
    held_out = held_out_photos(run.config, own, data)
    if earlier and earlier.calibrations and (cause := obstacle(held_out)):
        raise DataError(
            f"{out} would lose its calibration, as {cause}. Name photos with --data DIR."
        )
    if held_out.labels is None and (formats.int8 or formats.cascade):
        raise DataError(
            "This run has no photos, and --int8 and --cascade are judged by their accuracy. Name "
            "labelled photos that it was not trained on with --data DIR."
        )
    sources = {MAIN_GRAPH: _Source(model, model.deploy())}
    if paired := model.deploy_pair():
        sources[PAIR_GRAPH] = _Source(model, paired, ("image", "partner"))
    photos = dict.fromkeys(sources, held_out)
    if formats.cascade:
        small = load_first_stage(run, model)
        sources[SMALL_GRAPH] = _Source(small, small.deploy())
        pixels = np.stack([shrink(photo, small.backbone.size) for photo in held_out.pixels])
        photos[SMALL_GRAPH] = held_out._replace(pixels=pixels)
    dropped = dropped_parts(model)
    described = [f"{part.name} ({part.weights:,} weights)" for part in dropped]
    logger.info("Dropped, as only training needs them: %s.", ", ".join(described) or "nothing")

    with staged(out) as folder:
        graphs = {
            name: _write_graph(folder, name, source, photos[name].pixels, formats)
            for name, source in sources.items()
        }
        manifest = Manifest(
            method=run.config.method,
            backbone=run.config.backbone,
            weights_sha256=weights_sha256,
            imported_from=run.config.imported_from,
            labels=run.config.labels,
            regions=model.regions,
            preprocessing=run.config.preprocessing,
            graphs=graphs,
            files={path.name: sha256(path) for path in sorted(folder.iterdir())},
            dropped=dropped,
        )
        bundle, records = Bundle(folder, manifest), list[Verification]()
        for name, source in sources.items():
            reference = reference_for(source.model, name, photos[name])
            records += verify_graph(bundle, name, reference, formats.tensorrt, formats.torch)
            bundle = verify_on_openvino(bundle, name, reference)
        write_trained_on(folder, own)
        manifest = calibrated(bundle, held_out, own)
        manifest = manifest.model_copy(
            update={"verifications": (*records, *manifest.verifications)}
        )
        if formats.int8 or formats.cascade:
            max_drop = DEFAULT_MAX_DROP if formats.max_drop is None else formats.max_drop
            views = held_out_views(run.config, held_out.photos)
            manifest = judged(Bundle(folder, manifest), views, max_drop)
        write_record(folder / MANIFEST_FILE, manifest)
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
        int8=formats.int8 or _INT8_FILES["cpu"].format(MAIN_GRAPH) in earlier.files,
        tensorrt=formats.tensorrt or _INT8_FILES["tensorrt"].format(MAIN_GRAPH) in earlier.files,
        cascade=formats.cascade or SMALL_GRAPH in earlier.graphs,
        max_drop=earlier.max_drop if formats.max_drop is None else formats.max_drop,
    )


def _write_graph(
    folder: Path, name: str, source: _Source, photos: Pixels, formats: Formats
) -> Graph:
    size = photos.shape[1]
    example = example_inputs(len(source.inputs), size)
    fp32 = in_fp32(FromPixels(source.model.normalise, source.deployed), example)
    outputs = {output: tuple(values.shape[1:]) for output, values in fp32(*example).items()}
    variants: list[Variant] = []

    def add(variant: Variant) -> Path:
        logger.info("Writing %s", variant.file)
        variants.append(variant)
        return folder / variant.file

    path = add(Variant(name="fp32", file=f"{name}.onnx"))
    write_onnx(trace(fp32, example), source.inputs, list(outputs), path)
    if formats.fp16 or formats.torch:
        path = add(Variant(name="fp16", file=f"{name}.fp16.onnx"))
        write_onnx(trace(in_fp16(fp32), example), source.inputs, list(outputs), path)
    if formats.int8 and is_quantised(name):
        forms = {"cpu": ("cpu", "openvino")} | (
            {"tensorrt": ("tensorrt",)} if formats.tensorrt else {}
        )
        paths = {}
        for form, runtimes in forms.items():
            here = tuple(r for r in runtimes if not unavailable(r, RuntimeOptions()))
            file = _INT8_FILES[form].format(name)
            paths[form] = add(Variant(name="int8", file=file, runtimes=here))
        write_int8(fp32, list(outputs), photos, paths)
    return Graph(inputs=source.inputs, outputs=outputs, variants=tuple(variants), size=size)
