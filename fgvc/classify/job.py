"""From files to their results."""

from collections.abc import Iterable, Iterator
from itertools import tee
from pathlib import Path
from typing import NamedTuple

from fgvc._support.machine import usable_cores
from fgvc._support.parallel import map_ahead
from fgvc._support.walking import printable
from fgvc.answers import Answer
from fgvc.classifier import Classifier
from fgvc.classify.finding import Found
from fgvc.classify.overlays import write_overlay
from fgvc.errors import FgvcError, ImageError
from fgvc.images.formats import too_large_for_memory


class Result(NamedTuple):
    path: str
    answer: Answer | None = None
    error: str | None = None  # With neither, the file is of another kind and gets no row.
    overlay: str | None = None


class Job(NamedTuple):
    top_k: int
    overlays: Path | None = None

    def run(self, classifier: Classifier, files: Iterable[Found]) -> Iterator[Result]:
        """One result for each file, in order."""
        files, ahead = tee(files)
        paths = (b"" if file.problem else file.path for file in ahead)
        answers = classifier.classify_each(paths, self.top_k, self.overlays is not None)
        outcomes = zip(files, answers, strict=True)
        if self.overlays is None:
            return map(self._result, outcomes)
        return map_ahead(self._result, outcomes, usable_cores(), usable_cores())

    def _result(self, outcome: tuple[Found, Answer | ImageError]) -> Result:
        file, answer = outcome
        if isinstance(answer, ImageError):
            return _failure(file, answer)
        if self.overlays is None:
            return Result(printable(file.path), answer)
        try:
            overlay = write_overlay(Path(file.path), answer, self.overlays)
        except ImageError as error:  # It has changed or gone since.
            return _failure(file, error)
        except MemoryError as error:
            return _failure(file, too_large_for_memory(file.path, error))
        without_map = answer.model_copy(update={"heatmap": None})
        return Result(printable(file.path), without_map, overlay=printable(overlay.as_posix()))


def _failure(file: Found, error: ImageError) -> Result:
    path = printable(file.path)
    if not Path(file.path).parent.exists():
        # Error rows for all the rest would count as done on resuming.
        raise FgvcError(f"The folder of {path} is out of reach. Mend that, and add --resume.")
    if file.optional and error.code in ("not_an_image", "empty_image") and not file.problem:
        return Result(path)
    return Result(path, error=file.problem or str(error).removeprefix(f"{file.path}: "))
