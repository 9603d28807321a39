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
from fgvc.errors import FgvcError, RuntimeUnavailableError
from fgvc.runtimes import RUNTIMES, unavailable
from fgvc.runtimes.base import RuntimeOptions
from fgvc_bench.harness.client import client_processes, process_pool
from fgvc_bench.harness.jobs import Job
from fgvc_bench.harness.targets import Target, formats_for, targets
from fgvc_bench.harness.timing import interleave, percentiles
from fgvc_bench.harness.uploads import generated_uploads
from fgvc_bench.models.untrained import quiet, run_of, untrained_bundle
from fgvc_bench.report.sections import Section
from fgvc_bench.suites import overhead
from fgvc_bench.suites.interfaces import measure_interfaces
from fgvc_bench.suites.latency import compare_with_compiled, measure_latency
from fgvc_bench.suites.peers import Comparison
from fgvc_export.checks.verification import reference_for, verify_runtime
from fgvc_export.heldout import held_out_photos
from fgvc_train.engine.device import choose_device
from fgvc_train.methods import METHODS

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Timing is at the size that users serve. That each method works shows on a small network as well.
SMALL_BACKBONE, SMALL_SIZE = "resnet18.tv_in1k", 224
_BATCHES = (1, 8, 17, 32)  # 17 is padded the most.
_CORES_PER_EXPORT = 2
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


def check_gpu(folder: Path, backbone: str, size: int, seconds: float) -> GpuCheck:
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
        sections = list(filter(None, _measure(steps, pool, folder, runtimes, backbone, size)))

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
    backbone: str,
    size: int,
) -> Iterator[Section | None]:
    """The most important steps come first, and nothing else runs beside a timed one."""
    chosen = targets(runtimes)
    fastest = [target for target in chosen if target.variant == "fp16"]
    formats = formats_for(chosen)
    others = [method for method in METHODS if method not in overhead.ROLES]

    def prepare(name: str) -> Bundle | None:
        if name in others:
            make = partial(
                untrained_bundle, folder / name, name, SMALL_BACKBONE, SMALL_SIZE, formats, 8
            )
        else:
            make = partial(overhead.make_bundle, folder, name, backbone, size, formats)
        return steps.run(f"Train and export {name}", make)

    # DCL first, with as many others as can be exported in parallel with it.
    names = [*overhead.ROLES, *others]
    early, late = names[: _export_slots()], names[_export_slots() :]
    bundles = dict(zip(early, pool.map(prepare, early), strict=True))
    if dcl := bundles["dcl"]:
        yield steps.run(_FIRST_CHECK, partial(_check, [dcl], chosen))
        run = run_of(dcl)
        yield steps.run("Beside LitServe", partial(_compare_over_http, dcl))
        yield steps.run(
            "Beside compiled PyTorch", partial(compare_with_compiled, run, dcl, runtimes, 2)
        )
        yield steps.run("Latency", partial(measure_latency, run, dcl, fastest, _BATCHES, 1))
        one_client = partial(measure_interfaces, dcl, "auto", generated_uploads(), 1)
        yield from steps.run("One client", one_client) or ()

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


def _compare_over_http(bundle: Bundle) -> Section:
    with process_pool(client_processes()) as pool:
        return Comparison(pool, seconds=4, rounds=1).on_gpu(run_of(bundle), bundle)


def _check(bundles: Sequence[Bundle], chosen: Sequence[Target]) -> Section:
    rows = []
    for bundle in bundles:
        run = run_of(bundle)
        model, photos = run.load_model(), held_out_photos(run.config, run.photos(), None)
        references = {
            graph: reference_for(model, graph, photos) for graph in bundle.manifest.graphs
        }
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
