"""From files to their results."""

from collections.abc import Iterable, Iterator
from itertools import tee
from pathlib import Path
from typing import NamedTuple

from fgvc.answers import Answer
from fgvc.classifier import Classifier
from fgvc.errors import FgvcError, ImageError
from fgvc.folders.finding import Found
from fgvc.folders.overlays import write_overlay
from fgvc.machine import usable_cores
from fgvc.parallel import map_ahead
from fgvc.walking import printable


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
        path, overlay = printable(file.path), None
        if not isinstance(answer, ImageError) and self.overlays:
            try:
                overlay = printable(
                    write_overlay(Path(file.path), answer, self.overlays).as_posix()
                )
            except ImageError as error:  # It has changed or gone since.
                answer = error
        if isinstance(answer, ImageError) and not Path(file.path).parent.exists():
            # Error rows for all the rest would count as done on resuming.
            raise FgvcError(f"The folder of {path} is out of reach. Mend that, and add --resume.")
        if not isinstance(answer, ImageError):
            return Result(path, answer.model_copy(update={"heatmap": None}), None, overlay)
        if file.optional and answer.code in ("not_an_image", "empty_image") and not file.problem:
            return Result(path)
        return Result(path, None, file.problem or str(answer).removeprefix(f"{file.path}: "))
