"""Checking a GPU machine: training, export, every installed GPU runtime, and serving under load."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import fgvc
from fgvc._support.machine import usable_cores
from fgvc.bundle import Bundle
from fgvc.bundle.manifest import SMALL_GRAPH
from fgvc.errors import FgvcError, RuntimeUnavailableError
from fgvc.runtimes import RUNTIMES
from fgvc.runtimes.base import RuntimeOptions
from fgvc.runtimes.selection import unavailable
from fgvc_bench.harness.client import client_processes, process_pool
from fgvc_bench.harness.jobs import Job
from fgvc_bench.harness.targets import Target, formats_for, targets
from fgvc_bench.harness.timing import interleave, percentiles
from fgvc_bench.harness.uploads import generated_uploads
from fgvc_bench.models.untrained import (
    Model,
    one_pass,
    quiet,
    run_of,
    sending_on,
    untrained_bundle,
    untrained_run,
    with_assumption,
)
from fgvc_bench.report.sections import Section
from fgvc_bench.suites import overhead
from fgvc_bench.suites.interfaces import measure_interfaces
from fgvc_bench.suites.latency import compare_with_compiled, measure_latency
from fgvc_bench.suites.peers import Comparison
from fgvc_export.checks.verification import reference_for, verify_runtime
from fgvc_export.heldout import first_stage_photos, held_out_photos
from fgvc_train.engine.device import choose_device
from fgvc_train.first_stage import load_first_stage
from fgvc_train.methods import METHODS
from fgvc_train.run import Run

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Timing is at the size that users serve. That each method works shows on a small network as well.
SMALL_MODEL = Model("resnet18.tv_in1k", 224)
_BATCHES = (1, 8, 17, 32)  # 17 is padded the most.
_CORES_PER_EXPORT = 2
_HTTP_SECONDS = 4
_FIRST_CHECK = "Check DCL"
_OK, _LATE = "ok", "out of time"


class GpuCheck(NamedTuple):
    sections: list[Section]
    passed: bool


class _Steps:
    """Runs steps until the deadline, and keeps how each one ended."""

    def __init__(self, seconds: float, cleanup: ExitStack) -> None:
        self._deadline, self._cleanup = time.monotonic() + seconds, cleanup
        cleanup.callback(setattr, self, "_deadline", 0)  # After Ctrl-C, no queued step starts.
        self.rows: list[dict[str, Any]] = []

    def run(self, name: str, function: Callable[[], T]) -> T | None:
        started, result, outcome = time.monotonic(), None, _OK
        try:
            if started >= self._deadline:
                raise TimeoutError
            job = Job(function)
            self._cleanup.callback(job.stop)
            result = job.result(self._deadline)
        except TimeoutError:
            outcome = _LATE
        except FgvcError as error:
            outcome = f"failed: {error}"
        logger.info("%s: %s", name, outcome)
        self.rows.append({"Step": name, "Seconds": time.monotonic() - started, "Outcome": outcome})
        return result


def check_gpu(folder: Path, model: Model, sent_on: float, seconds: float) -> GpuCheck:
    reasons = {
        name: unavailable(name, RuntimeOptions()) for name, e in RUNTIMES.items() if e.on_gpu
    }
    runtimes = [name for name, reason in reasons.items() if reason is None]
    if not runtimes:
        raise RuntimeUnavailableError(reasons["cuda"])
    notes = [
        f"Training ran on {choose_device('cuda')}, for a few steps from random weights.",
        *(f"Not tried: {reason}" for reason in reasons.values() if reason),
    ]
    with ThreadPoolExecutor(_export_slots()) as pool, ExitStack() as cleanup:
        steps = _Steps(seconds, cleanup)
        sections = list(filter(None, _measure(steps, pool, folder, runtimes, model, sent_on)))

    outcomes = {row["Step"]: row["Outcome"] for row in steps.rows}
    faulty = any((section.verdict or "").startswith(("refuted", "failed")) for section in sections)
    if faulty or outcomes.get(_FIRST_CHECK) != _OK or {*outcomes.values()} - {_OK, _LATE}:
        verdict = "failed"
    else:
        verdict = "passed as far as time allowed" if _LATE in outcomes.values() else "passed"
    summary = Section(title="Steps", notes=notes, rows=steps.rows, verdict=verdict)
    return GpuCheck([*sections, summary], verdict != "failed")


def _export_slots() -> int:
    return max(1, usable_cores() // _CORES_PER_EXPORT)


def _measure(
    steps: _Steps,
    pool: ThreadPoolExecutor,
    folder: Path,
    runtimes: list[str],
    model: Model,
    sent_on: float,
) -> Iterator[Section | None]:
    """The most important steps come first, and nothing else runs beside a timed one."""
    chosen = targets(runtimes)
    fastest = [target for target in chosen if target.variant == "fp16"]
    formats = formats_for(chosen)
    others = [method for method in METHODS if method not in overhead.ROLES]

    def prepare(name: str) -> Bundle | None:
        if name in others:
            make = partial(untrained_bundle, folder / name, name, SMALL_MODEL, formats, 8)
        else:
            make = partial(overhead.make_bundle, folder, name, model, formats)
        return steps.run(f"Train and export {name}", make)

    # DCL first, with as many others as can be exported in parallel with it.
    names = [*overhead.ROLES, *others]
    early, late = names[: _export_slots()], names[_export_slots() :]
    make_peer = partial(untrained_run, folder / "peer", "dcl", one_pass(model, on_gpu=True))
    exports = pool.map(prepare, early)
    peer = steps.run("Train the peers' model", make_peer) if model.glances else None
    bundles = dict(zip(early, exports, strict=True))
    if dcl := bundles["dcl"]:
        yield steps.run(_FIRST_CHECK, partial(_check, [dcl], chosen))
        run = run_of(dcl)
        if peer := (peer if model.glances else run):
            yield steps.run("Beside LitServe", partial(_compare_over_http, peer, dcl, sent_on))
            compiled = partial(compare_with_compiled, peer, dcl, runtimes, 2, sent_on)
            yield steps.run("Beside compiled PyTorch", compiled)
        latency = partial(measure_latency, run, dcl, fastest, _BATCHES, 1)
        yield from steps.run("Latency", latency) or ()
        yield from steps.run("One client", partial(_one_client, dcl, sent_on)) or ()

    bundles |= zip(late, pool.map(prepare, late), strict=True)
    if small := [bundle for name in others if (bundle := bundles[name])]:
        yield steps.run("Check the other methods", partial(_check, small, fastest))
    trio = [bundle for role in overhead.ROLES if (bundle := bundles[role])]
    if len(trio) == len(overhead.ROLES):
        compared = overhead.Bundles(*trio)
        yield overhead.compare_structure(compared)
        for target in fastest:
            compare = partial(overhead.compare_time, compared, [target], (1, 8), 10)
            yield steps.run(f"Overhead on {target}", compare)


def _compare_over_http(peer: Run, bundle: Bundle, sent_on: float, device: str = "cuda") -> Section:
    bodies = generated_uploads()
    with process_pool(client_processes()) as pool:
        comparison = Comparison(pool, _HTTP_SECONDS, rounds=1)
        section = comparison.on_gpu(peer, sending_on(bundle, sent_on, bodies), bodies, device)
    return with_assumption(section, bundle, sent_on)


def _one_client(bundle: Bundle, sent_on: float) -> list[Section]:
    bodies = generated_uploads()
    sections = measure_interfaces(sending_on(bundle, sent_on, bodies), "auto", bodies, 1)
    return [with_assumption(section, bundle, sent_on) for section in sections]


def _check(bundles: Sequence[Bundle], chosen: Sequence[Target]) -> Section:
    rows = []
    for bundle in bundles:
        run = run_of(bundle)
        model, photos = run.load_model(), held_out_photos(run.config, run.photos(), None)
        references = {}
        for graph, described in bundle.manifest.graphs.items():
            if graph == SMALL_GRAPH:
                small = first_stage_photos(photos, run.config, described.size)
                references[graph] = reference_for(load_first_stage(run, model), graph, small)
            else:
                references[graph] = reference_for(model, graph, photos)
        for target in chosen:
            started = time.monotonic()
            with fgvc.load(bundle.folder, max_batch=8, **target._asdict()) as classifier, quiet():
                start_up = time.monotonic() - started
                for graph, runtime in classifier.runtimes.items():
                    reference = references[graph]
                    record = verify_runtime(runtime, reference)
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
