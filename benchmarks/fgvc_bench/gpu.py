"""Proving a GPU machine: training, export, every installed GPU runtime, and serving under load."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import fgvc
from fgvc.bundle import Bundle
from fgvc.errors import FgvcError, RuntimeUnavailableError
from fgvc.machine import usable_cores
from fgvc.runtimes import RUNTIMES, unavailable
from fgvc.runtimes.base import RuntimeOptions
from fgvc_bench import overhead
from fgvc_bench.jobs import Job
from fgvc_bench.latency import measure_latency
from fgvc_bench.load import generated_uploads, measure_load
from fgvc_bench.report import Section
from fgvc_bench.subjects import Target, brief_bundle, formats_for, quiet, run_of, targets
from fgvc_bench.timing import interleave, percentiles
from fgvc_export.heldout import held_out_photos, reference_for
from fgvc_export.verification import verify_runtime
from fgvc_train.device import choose_device
from fgvc_train.methods import METHODS

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Timing is at the size that users serve. That each method works shows on a small network as well.
SMALL_BACKBONE, SMALL_SIZE = "resnet18.tv_in1k", 224
_CORES_PER_EXPORT = 2


class Proof(NamedTuple):
    sections: list[Section]
    passed: bool


class _Steps:
    """Runs steps until the deadline, and keeps how each one ended."""

    def __init__(self, seconds: float, cleanup: ExitStack) -> None:
        self._deadline, self._cleanup = time.monotonic() + seconds, cleanup
        cleanup.callback(setattr, self, "_deadline", 0)  # After Ctrl-C, no queued step starts.
        self.rows: list[dict[str, Any]] = []

    def run(self, name: str, function: Callable[[], T]) -> T | None:
        started, result, outcome = time.monotonic(), None, "ok"
        try:
            if started >= self._deadline:
                raise TimeoutError
            job = Job(function)
            self._cleanup.callback(job.stop)
            result = job.result(self._deadline)
        except TimeoutError:
            outcome = "out of time"
        except FgvcError as error:
            outcome = f"failed: {error}"
        logger.info("%s: %s", name, outcome)
        self.rows.append({"Step": name, "Seconds": time.monotonic() - started, "Outcome": outcome})
        return result


def prove_gpu(folder: Path, backbone: str, size: int, seconds: float) -> Proof:
    reasons = {name: unavailable(name, RuntimeOptions()) for name in RUNTIMES if name != "cpu"}
    runtimes = [name for name, reason in reasons.items() if reason is None]
    if not runtimes:
        raise RuntimeUnavailableError(reasons["cuda"])
    device = choose_device("cuda")
    chosen = targets(runtimes)
    fastest = [target for target in chosen if target.variant == "fp16"]
    formats = formats_for(chosen)

    with (
        ThreadPoolExecutor(max(1, usable_cores() // _CORES_PER_EXPORT)) as pool,
        ExitStack() as cleanup,
    ):
        steps = _Steps(seconds, cleanup)
        large = [
            pool.submit(
                steps.run,
                f"Train and export {role}, {backbone}",
                partial(overhead.make_rival, folder, role, backbone, size, formats),
            )
            for role in overhead.ROLES
        ]
        small = {
            method: pool.submit(
                steps.run,
                f"Train and export {method}, {SMALL_BACKBONE}",
                partial(
                    brief_bundle, folder / method, method, SMALL_BACKBONE, SMALL_SIZE, formats, 8
                ),
            )
            for method in METHODS
            if method not in overhead.ROLES
        }
        rivals = [future.result() for future in large]
        bundles = [bundle for future in small.values() if (bundle := future.result())]

        # From here on, one step at a time, and the most telling first.
        results: list[Section | None] = []
        if dcl := rivals[0]:
            results.append(steps.run("Check DCL", partial(_check, [dcl], chosen)))
            timing = partial(measure_latency, run_of(dcl), dcl, chosen, (1, 8, 32), 2)
            results.append(steps.run("Latency", timing))
            for name in runtimes:
                load = partial(measure_load, dcl, name, generated_uploads(), [None], 4, 1)
                results.append(steps.run(f"Load on {name}", load))
        if bundles:
            results.append(steps.run("Check the other methods", partial(_check, bundles, fastest)))
        if all(rivals):
            trio = overhead.Rivals(*filter(None, rivals))
            results.append(overhead.compare_structure(trio))
            for target in fastest:
                compare = partial(overhead.compare_time, trio, [target], (1, 8), 3, 5)
                results.append(steps.run(f"Overhead on {target}", compare))

    sections = [section for section in results if section]
    outcomes = {row["Outcome"] for row in steps.rows}
    checked = any(row["Step"] == "Check DCL" and row["Outcome"] == "ok" for row in steps.rows)
    faulty = any(
        section.verdict == "refuted" or any(row.get("Failed") for row in section.rows)
        for section in sections
    )
    passed = checked and not faulty and outcomes <= {"ok", "out of time"}
    summary = Section(
        title="Steps",
        notes=[
            f"Training ran on {device}, for a few steps from random weights on drawn photos.",
            *(f"Not tried: {reason}" for reason in reasons.values() if reason),
        ],
        rows=steps.rows,
        verdict="failed"
        if not passed
        else "passed"
        if outcomes == {"ok"}
        else "passed as far as time allowed",
    )
    return Proof([*sections, summary], passed)


def _check(bundles: Sequence[Bundle], chosen: Sequence[Target]) -> Section:
    rows = []
    for bundle in bundles:
        run = run_of(bundle)
        model, photos = run.load_model(), held_out_photos(run, None)
        references = {
            graph: reference_for(model, graph, photos) for graph in bundle.manifest.graphs
        }
        for target in chosen:
            started = time.monotonic()
            with fgvc.load(bundle.folder, max_batch=8, **target._asdict()) as classifier, quiet():
                start_up = time.monotonic() - started
                for graph, runtime in classifier.runtimes.items():
                    reference = references[graph]
                    record = verify_runtime(runtime, *reference)
                    call = partial(runtime.run, *(pixels[:1] for pixels in reference.inputs))
                    rows.append(
                        {
                            "Method": run.config.method,
                            "Graph": graph,
                            "Runtime": str(target),
                            "Start-up s": start_up,
                            "Photos": record.photos,
                            "Largest logit error": record.max_logit_error,
                            "Top-1 disagreements": record.top1_disagreements,
                            **percentiles(interleave({graph: call}, 0.2)[graph], 50),
                        }
                    )
    return Section(
        title=f"Agreement with the training model: {run.config.backbone} at {run.config.size} px",
        rows=rows,
    )
