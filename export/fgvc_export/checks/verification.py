"""Running each written file beside the training model."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fgvc.bundle import Bundle
from fgvc.bundle.agreement import Outputs, Rerun, agreeing_share, decided_rows, require_agreement
from fgvc.bundle.manifest import PAIR_GRAPH, Variant, Verification
from fgvc.errors import FgvcError
from fgvc.images.colour import Pixels
from fgvc.runtimes import REFERENCE, RUNTIMES
from fgvc.runtimes.base import Runtime, RuntimeOptions, concatenate
from fgvc.runtimes.selection import choices, open_runtime, unavailable
from fgvc_export.checks.statistics import paired_difference
from fgvc_export.heldout import HeldOut
from fgvc_train.engine.device import choose_device
from fgvc_train.methods.base import Method, Tensors

logger = logging.getLogger(__name__)

_BATCH = 8
_OPTIONS = RuntimeOptions(max_batch=_BATCH)
# The GPU runtimes that start in seconds, and the one that all others check themselves against.
FLOAT_RUNTIMES = (*(n for n, e in RUNTIMES.items() if e.on_gpu and not e.builds_engine), REFERENCE)


class Reference(NamedTuple):
    inputs: Sequence[Pixels]  # one batch for each input of a graph
    labels: NDArray[np.int64] | None
    outputs: Outputs
    rerun: Rerun | None


def reference_for(model: Method, graph: str, photos: HeldOut) -> Reference:
    device = choose_device().place
    deployed = model.to(device).deploy().eval()

    def single(images: torch.Tensor) -> Tensors:
        # The training model has no heat map, so that output alone is the stripped module's.
        outputs: Tensors = model(images)
        return outputs | {"heatmap": deployed(images)["heatmap"]}

    forward: Callable[..., Tensors] = single
    inputs = [photos.pixels]
    if graph == PAIR_GRAPH:
        forward, inputs = model.forward_pair, [photos.pixels, np.roll(photos.pixels, 1, axis=0)]

    def run(network: Callable[..., Tensors], rows: slice) -> Outputs:
        batch = (torch.from_numpy(pixels[rows]).to(device) for pixels in inputs)
        # In full FP32: on a GPU, convolutions would otherwise round to TF32.
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            outputs = network(*map(model.normalise, batch))
        return {name: values.cpu().numpy() for name, values in outputs.items()}

    def rerun(row: int, regions: Outputs) -> Outputs:
        given = {name: torch.tensor(values, device=device) for name, values in regions.items()}
        return run(partial(model.forward_at, given=given), slice(row, row + 1))

    starts = range(0, len(photos.pixels), _BATCH)
    outputs = concatenate([run(forward, slice(start, start + _BATCH)) for start in starts])
    return Reference(inputs, photos.labels, outputs, rerun if model.zooms else None)


def verify_graph(
    bundle: Bundle,
    graph: str,
    reference: Reference,
    written: Collection[str],
    asked: Sequence[str],
) -> Iterator[Verification]:
    """Check the float files, or raise. Those `written`, or on a new runtime, get a record.

    The others are checked too, since what is added must be of the same network. `asked` names
    runtimes that must be among the checks.
    """
    recorded = {(r.variant, r.runtime) for r in bundle.manifest.verifications if r.graph == graph}
    for precision, file in bundle.variants(graph, REFERENCE).items():
        if precision == "int8" or not (bundle.folder / file).is_file():
            continue
        # On a GPU if there is one, since a CPU does not round FP16 the way a GPU does.
        checks: list[tuple[str | Sequence[str], RuntimeOptions]] = [(FLOAT_RUNTIMES, _OPTIONS)]
        for name in asked:
            if precision != next(choices(bundle, graph, [name]))[1]:
                continue
            if RUNTIMES[name].builds_engine:
                checks.append((name, RuntimeOptions()))
            elif unavailable(name, _OPTIONS):
                checks.append((name, RuntimeOptions(device="cpu")))
        of_another_run = f"The bundle's {file} is not this run's model: {{}}. Choose another --out."
        complaint = "" if file in written else of_another_run
        for names, options in checks:
            with closing(open_runtime(bundle, graph, names, precision, options)) as runtime:
                record = verify_runtime(runtime, reference, complaint)
            if file in written or (precision, record.runtime) not in recorded:
                yield record
    for name in asked:
        if "int8" in bundle.variants(graph, name):
            # The budget measures it, unless it is an earlier one that only lacks its engine.
            open_runtime(bundle, graph, name, "int8", RuntimeOptions()).close()


def verify_on_cpus(bundle: Bundle, graph: str, reference: Reference) -> Bundle:
    """The bundle with the other CPU runtimes' records, and with bf16 if the graph passes in it.

    Nobody asked for either, so a failure leaves them out rather than stop the export.
    """
    for name, entry in RUNTIMES.items():
        if entry.on_gpu or name == REFERENCE or unavailable(name, RuntimeOptions()):
            continue
        described = bundle.manifest.graphs[graph]
        file = bundle.variants(graph, name)["fp32"]
        trials = {"fp32": described.variants}
        # bf16 is one switch for the whole graph, and 8 bits cannot place a zoom to the pixel.
        if "bf16" in entry.variants and not described.zooms:
            bf16 = Variant(name="bf16", file=file, runtimes=(name,))
            trials["bf16"] = (*described.variants, bf16)
        for precision, variants in trials.items():
            manifest = bundle.manifest.with_variants(graph, variants)
            trial = Bundle(bundle.folder, manifest)
            try:
                with closing(open_runtime(trial, graph, name, precision, RuntimeOptions())) as r:
                    record = verify_runtime(r, reference, "{}.")
            except (FgvcError, RuntimeError) as error:
                logger.info("%s is not offered as %s on %s: %s", file, precision, name, error)
                break
            bundle = Bundle(bundle.folder, manifest.with_records([record]))
    return bundle


def _refusal(runtime: Runtime) -> str:
    return (
        f"{runtime.file.path.name} as {runtime} disagrees with the training model: {{}}. No bundle "
        "was written. "
        + (
            "FP16 may be too coarse for this network. Export it without --fp16 and --torch."
            if runtime.file.precision == "fp16"
            else "Upgrade torch and onnxscript, or try another backbone."
        )
    )


def verify_runtime(runtime: Runtime, against: Reference, complaint: str = "") -> Verification:
    inputs, labels, reference, rerun = against
    file, count = runtime.file, len(inputs[0])
    # A lone image first: a batch axis that tracing froze would show here.
    parts = [slice(0, 1), slice(1, None)][:count]
    outputs = concatenate([runtime.run(*(pixels[part] for pixels in inputs)) for part in parts])
    require_agreement(
        {name: values for name, values in reference.items() if name in outputs},
        outputs,
        file.precision,
        complaint or _refusal(runtime),
        rerun,
        file.graph.choices,
    )
    expected, actual = reference["logits"], outputs["logits"]
    decided = decided_rows(reference, file.graph.choices)
    correct, before = (logits.argmax(1) == labels for logits in (actual, expected))
    record = Verification(
        graph=file.graph_name,
        variant=file.precision,
        runtime=runtime.name,
        device=runtime.device,
        emulated=file.precision == "fp16" and runtime.device == "cpu",
        photos=count,
        max_logit_error=float(np.abs(actual - expected)[decided].max()),
        top1_disagreements=int((actual.argmax(1) != expected.argmax(1)).sum()),
        generated=labels is None,
        accuracy=None if labels is None else 100 * float(correct.mean()),
        accuracy_change=None if labels is None else paired_difference(correct, before),
        agreeing_poses=agreeing_share(reference, outputs, file.graph.choices),
    )
    logger.info(
        "Verified %s as %s%s on %d %s: largest logit error %.2g, %d top-1 disagreements%s.",
        *(file.path.name, runtime, ", emulated," if record.emulated else "", record.photos),
        "generated images" if record.generated else "photos",
        *(record.max_logit_error, record.top1_disagreements),
        "" if record.generated else f", top-1 {record.accuracy:.1f} %",
    )
    if record.agreeing_poses is not None:
        logger.info("It chose the same pose in %.1f %% of searches.", 100 * record.agreeing_poses)
    return record
