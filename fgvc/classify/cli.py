"""`fgvc-classify`."""

import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fgvc
from fgvc._support.command import (
    Cascade,
    Cluster,
    Cpus,
    Device,
    Gpus,
    RuntimeName,
    Variant,
    application,
    run,
)
from fgvc.errors import FgvcError


def classify_command(
    bundle: Annotated[Path, Argument(help="The model's folder, as fgvc-export wrote it.")],
    paths: Annotated[
        list[Path], Argument(metavar="PATH...", help="Photos, or folders to search recursively.")
    ],
    out: Annotated[
        Path | None,
        Option(help="Write the results to this .csv or .jsonl file.  [default: print them]"),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Skip the photos that already have a row in --out.")
    ] = False,
    top_k: Annotated[
        int, Option(min=1, max=1000, help="How many classes to write for each photo.")
    ] = 3,
    overlays: Annotated[
        Path | None, Option(help="Save a copy of each photo with its heat map in this folder.")
    ] = None,
    box: Annotated[
        str | None,
        Option(
            metavar="X1,Y1,X2,Y2",
            help="Look only at this part of each photo, given in pixels of the upright photo.",
        ),
    ] = None,
    runtime: RuntimeName = "auto",
    variant: Variant = "auto",
    cascade: Cascade = True,
    device: Device = "auto",
    ray: Cluster = None,
    cpus: Cpus = 2,
    gpus: Gpus = 0,
) -> None:
    """Classify photos and folders. A file that cannot be read gets a row with its error.

    \b
    Examples:
      fgvc-classify models/dcl bird.jpg
      fgvc-classify models/dcl photos/ --out results.csv
      fgvc-classify models/dcl photos/ --out results.csv --resume
    """
    if resume and not out:
        raise FgvcError("--resume needs --out, which names the results file to continue.")
    if ray and device != "auto":
        raise FgvcError("With --ray, use --gpus in place of --device.")
    from fgvc._support.progress import progress_bar
    from fgvc.bundle import Bundle
    from fgvc.bundle.manifest import SMALL_GRAPH
    from fgvc.classify.inputs import find_files
    from fgvc.classify.job import Job
    from fgvc.classify.output import ResultFile, TerminalTable
    from fgvc.images.framing import Box

    job = Job(top_k, overlays, None if box is None else Box.checked(box))
    manifest = Bundle.open(bundle).manifest
    files = partial(find_files, paths, [path for path in (out, overlays) if path])
    if not (total := sum(1 for _ in files())):
        raise FgvcError(f"There are no files in {paths[0]}. Name photos, or folders of them.")
    cascade_off = not cascade and SMALL_GRAPH in manifest.graphs
    file = ResultFile(out, job, manifest.version, resume, cascade_off) if out else None
    load = partial(
        fgvc.load,
        bundle.absolute() if ray else bundle,
        runtime=runtime,
        variant=variant,
        cascade=cascade,
        device=device,
    )
    counts: Counter[str] = Counter()
    with ExitStack() as stack:
        if ray:
            from fgvc._support.ray import Share, connected
            from fgvc.classify.ray import run_on_cluster

            stack.enter_context(connected(ray, share := Share(cpus, gpus)))
            classify = partial(run_on_cluster, load, share, job)
        else:
            classify = partial(job.run, stack.enter_context(load()))
        rows = TerminalTable(manifest.labels) if file is None else stack.enter_context(file)
        existing = 0 if file is None else len(file)
        results = classify(f for f in files() if file is None or not file.has(f.path))
        bar = stack.enter_context(progress_bar())
        try:
            for result in bar.track(
                results, total, min(existing, total), description="Classifying"
            ):
                kind = "classified" if result.answer else "failed" if result.error else "skipped"
                counts.update({kind: 1, "unknown": bool(result.answer and result.answer.unknown)})
                if kind != "skipped":
                    rows.add(result)
        except KeyboardInterrupt:
            if out:
                print(f"Stopped. Add --resume to continue from {out}.", file=sys.stderr)
            raise
    print(_summary(counts, existing, out), file=sys.stdout if out else sys.stderr)
    if not counts["classified"] and not existing:
        raise FgvcError("No photo could be classified. Each row says why.")


def _summary(counts: Counter[str], existing: int, out: Path | None) -> str:
    parts = [
        f"Classified {counts['classified']:,} photo(s), with {counts['unknown']:,} marked unknown.",
        counts["failed"] and f"{counts['failed']:,} got no answer; their rows say why.",
        counts["skipped"] and f"Skipped {counts['skipped']:,} file(s) that are not images.",
        existing and f"Kept {existing:,} existing row(s).",
        out and f"The results are in {out}.",
    ]
    return " ".join(str(part) for part in parts if part)


def main() -> None:
    run(application(classify_command), extras="cpu")
