"""From a run to a bundle."""

import hashlib
import logging
from pathlib import Path
from typing import NamedTuple

from torch import nn

from fgvc._support.files import sha256
from fgvc.bundle import Bundle
from fgvc.bundle.manifest import (
    MAIN_GRAPH,
    PAIR_GRAPH,
    SMALL_GRAPH,
    DroppedPart,
    Graph,
    Manifest,
    Variant,
)
from fgvc.errors import BundleError
from fgvc.runtimes import RUNTIMES
from fgvc.runtimes.base import RuntimeOptions
from fgvc.runtimes.selection import require_runtime
from fgvc_export.checks.budget import within_budget
from fgvc_export.checks.calibration import calibrated, with_new_variants_calibrated
from fgvc_export.checks.verification import reference_for, verify_graph, verify_on_cpus
from fgvc_export.graph.int8 import write_int8
from fgvc_export.graph.modules import FromPixels, in_fp16, in_fp32
from fgvc_export.graph.writers import example_inputs, trace, write_onnx
from fgvc_export.heldout import HeldOut, Views, first_stage_photos
from fgvc_export.planning import Formats, Plan, plan_export
from fgvc_export.staging import copy_sound_files, earlier_export, finish, staged
from fgvc_export.trained_on import write_trained_on
from fgvc_train.first_stage import first_stage_weights, load_first_stage
from fgvc_train.methods.base import Method
from fgvc_train.run import Run

__all__ = ["Formats", "dropped_parts", "export", "weights_hash"]

logger = logging.getLogger(__name__)

# One checkpoint may be imported twice, with other labels or framing.
_IDENTITY = ("weights_sha256", "labels", "preprocessing")


class _Source(NamedTuple):
    model: Method
    deployed: nn.Module
    photos: HeldOut
    inputs: tuple[str, ...] = ("image",)


def export(run: Run, out: Path, formats: Formats, data: Path | None = None) -> Bundle:
    """Write a verified bundle to `out` or add to the one there, or raise and leave it as it was."""
    model = run.load_model()
    for name in formats.runtimes:
        if RUNTIMES[name].builds_engine:
            require_runtime(name, RuntimeOptions())
    dropped = dropped_parts(model)
    described = [f"{part.name} ({part.weights:,} weights)" for part in dropped]
    logger.info("Dropped, as only training needs them: %s.", ", ".join(described) or "nothing")
    # It has no graphs yet, so it would not pass as a manifest.
    blank = Manifest.model_construct(
        method=run.config.method,
        backbone=run.config.backbone,
        weights_sha256=weights_hash(run),
        imported_from=run.config.imported_from,
        labels=run.config.labels,
        regions=model.regions,
        preprocessing=run.config.preprocessing,
        graphs={},
        files={},
        dropped=dropped,
    )
    with staged(out) as folder:
        earlier = earlier_export(out) or blank
        if any(getattr(earlier, field) != getattr(blank, field) for field in _IDENTITY):
            raise BundleError(
                f"{out} holds another model, which will not be overwritten. Move or delete it, or "
                "choose another --out."
            )
        sound = copy_sound_files(out, earlier, folder)
        plan = plan_export(run, model, earlier, sound, formats, data)
        bundle = _with_graphs(Bundle(folder, earlier), run, model, plan)
        if earlier is blank or earlier.format_version == 1:
            write_trained_on(folder, run.photos())
        manifest = bundle.manifest
        if plan.calibrates:
            manifest = calibrated(bundle, plan.held_out, run.photos())
        elif plan.checks_budget:  # Only then is there a new graph or a new INT8 file.
            manifest = with_new_variants_calibrated(bundle, plan.held_out, run.photos())
        if plan.checks_budget:
            views = Views(plan.held_out.photos, run.config)
            is_same = SMALL_GRAPH in earlier.graphs and plan.max_drop == earlier.max_drop
            only_int8 = is_same and not plan.calibrates
            manifest = within_budget(Bundle(folder, manifest), views, plan.max_drop, only_int8)
        finish(folder, out, manifest)
    return Bundle.open(out)


def weights_hash(run: Run) -> str:
    """A glance chooses what the full model sees, so its weights are part of the model's."""
    own = sha256(run.weights_file)
    if not run.config.glances:
        return own
    return hashlib.sha256((own + sha256(first_stage_weights(run))).encode()).hexdigest()


def dropped_parts(model: Method) -> tuple[DroppedPart, ...]:
    return tuple(
        DroppedPart(
            name=description,
            weights=sum(weight.numel() for weight in model.get_submodule(attribute).parameters()),
        )
        for attribute, description in model.training_only.items()
    )


def _with_graphs(bundle: Bundle, run: Run, model: Method, plan: Plan) -> Bundle:
    """With the planned files written, and its float files verified."""
    held_out, formats = plan.held_out, plan.formats
    sources = {MAIN_GRAPH: _Source(model, model.deploy(), held_out)}
    if paired := model.deploy_pair():
        sources[PAIR_GRAPH] = _Source(model, paired, held_out, ("image", "partner"))
    if SMALL_GRAPH in plan.variants:
        small = load_first_stage(run, model)
        photos = first_stage_photos(held_out, run.config, small.backbone.size)
        sources[SMALL_GRAPH] = _Source(small, small.deploy(), photos)

    folder, earlier = bundle.folder, bundle.manifest
    graphs, files = dict(earlier.graphs), dict(earlier.files)
    for name, source in sources.items():
        variants = plan.variants[name]
        if new := [v for v in variants if v.file in plan.written and v.name != "bf16"]:
            graphs[name] = _write_graph(folder, source, new, variants)
            files |= {variant.file: sha256(folder / variant.file) for variant in new}
    bundle = Bundle(folder, earlier.model_copy(update={"graphs": graphs, "files": files}))
    for name, source in sources.items():
        reference = reference_for(source.model, name, source.photos)
        records = verify_graph(bundle, name, reference, plan.written, formats.runtimes)
        bundle = Bundle(folder, bundle.manifest.with_records(records))
        # In an earlier graph, bf16 would change the answers of those who asked for nothing.
        if name not in earlier.graphs:
            bundle = verify_on_cpus(bundle, name, reference)
    return bundle


def _write_graph(folder: Path, source: _Source, new: list[Variant], listed: list[Variant]) -> Graph:
    photos = source.photos.pixels
    size = photos.shape[1]
    example = example_inputs(len(source.inputs), size)
    fp32 = in_fp32(FromPixels(source.model.normalise, source.deployed), example)
    outputs = {output: tuple(values.shape[1:]) for output, values in fp32(*example).items()}
    int8_paths = {}
    for variant in new:
        logger.info("Writing %s", variant.file)
        if variant.name == "int8" and (form := RUNTIMES[variant.runtimes[0]].int8_form):
            int8_paths[form] = folder / variant.file
        else:
            module = in_fp16(fp32) if variant.name == "fp16" else fp32
            write_onnx(trace(module, example), source.inputs, list(outputs), folder / variant.file)
    if int8_paths:
        write_int8(fp32, list(outputs), photos, int8_paths)
    return Graph(
        inputs=source.inputs,
        outputs=outputs,
        variants=tuple(listed),
        size=size,
        zooms=source.model.zooms,
        choices=dict(source.model.choices),
    )
