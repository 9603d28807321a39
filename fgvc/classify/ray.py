"""A job on Ray Data. Each node must see the bundle and the photos under the same paths."""

import logging
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray.data
from ray.exceptions import RayError

from fgvc._support.parallel import chunks
from fgvc._support.ray import Share
from fgvc.classifier import Classifier
from fgvc.classify.inputs import InputFile
from fgvc.classify.job import Job, Result
from fgvc.errors import FgvcError

# The unit that is given out, retried after a worker's death, and written.
_FILES_EACH = 128


class _Worker:
    def __init__(self, load: Callable[..., Classifier], share: Share, job: Job, cwd: Path) -> None:
        with suppress(OSError):  # Absolute paths do not need it.
            os.chdir(cwd)
        self._classifier, self._job = share.load(load), job

    def __call__(self, row: dict[str, Any]) -> dict[str, bytes]:
        results = list(self._job.run(self._classifier, pickle.loads(row["files"])))
        return {"results": pickle.dumps(results)}


def run_on_cluster(
    load: Callable[..., Classifier], share: Share, job: Job, files: Iterable[InputFile]
) -> Iterator[Result]:
    """In the order in which they finish."""
    rows = [{"files": pickle.dumps(chunk)} for chunk in chunks(files, _FILES_EACH)]
    if not rows:
        return
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False
    workers = min(share.places(), len(rows))
    results = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
        _Worker,
        fn_constructor_args=(load, share, job, Path.cwd()),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers, initial_size=workers),
        num_cpus=share.cpus,
        num_gpus=share.gpus,
    )
    try:
        for row in results.iter_rows():
            yield from pickle.loads(row["results"])
    except RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise FgvcError(f"A worker failed: {cause}") from error
