"""Classifying files, with one result for each."""

from collections.abc import Iterable, Iterator
from itertools import tee
from pathlib import Path
from typing import NamedTuple

from fgvc._support.machine import usable_cores
from fgvc._support.parallel import map_ahead
from fgvc._support.walking import printable
from fgvc.answers import Answer
from fgvc.classifier import Classifier
from fgvc.classify.inputs import InputFile
from fgvc.classify.overlays import write_overlay
from fgvc.errors import FgvcError, ImageError
from fgvc.images.formats import too_large_for_memory
from fgvc.images.framing import Box


class Result(NamedTuple):
    path: str
    answer: Answer | None = None
    error: str | None = None  # With no answer and no error, the file is skipped.
    overlay: str | None = None


class Job(NamedTuple):
    top_k: int
    overlays: Path | None = None
    box: Box | None = None

    def run(self, classifier: Classifier, files: Iterable[InputFile]) -> Iterator[Result]:
        """One result for each file, in order."""
        files, ahead = tee(files)
        paths = (b"" if file.problem else file.path for file in ahead)
        answers = classifier.classify_each(paths, self.top_k, self.overlays is not None, self.box)
        outcomes = zip(files, answers, strict=True)
        if self.overlays is None:
            return map(self._result, outcomes)
        return map_ahead(self._result, outcomes, usable_cores(), usable_cores())

    def _result(self, outcome: tuple[InputFile, Answer | ImageError]) -> Result:
        file, answer = outcome
        if isinstance(answer, ImageError):
            return _failure(file, answer)
        if self.overlays is None:
            return Result(printable(file.path), answer)
        try:
            overlay = write_overlay(Path(file.path), answer, self.box, self.overlays)
        except ImageError as error:  # It has changed or gone since.
            return _failure(file, error)
        except MemoryError as error:
            return _failure(file, too_large_for_memory(file.path, error))
        without_map = answer.model_copy(update={"heatmap": None})
        return Result(printable(file.path), without_map, overlay=printable(overlay.as_posix()))


def _failure(file: InputFile, error: ImageError) -> Result:
    path = printable(file.path)
    if not Path(file.path).parent.exists():
        # Otherwise all remaining files would get error rows, which --resume does not retry.
        raise FgvcError(
            f"The folder of {path} is no longer accessible. Restore it, and add --resume."
        )
    if file.optional and error.code in ("not_an_image", "empty_image") and not file.problem:
        return Result(path)
    return Result(path, error=file.problem or str(error).removeprefix(f"{file.path}: "))
