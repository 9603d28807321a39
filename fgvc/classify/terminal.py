"""The results as a table in the terminal, printed as they come."""

from collections.abc import Sequence

from rich.cells import cell_len

from fgvc.classify.job import Result

_WIDEST_LABEL = 40


class Table:
    def __init__(self, labels: Sequence[str]) -> None:
        self._width = min(_WIDEST_LABEL, max(cell_len(label) for label in (*labels, "Label")))
        self._print("Label", "Probability", "Unknown", "Path")

    def add(self, result: Result) -> None:
        if answer := result.answer:
            unknown = {True: "yes", False: "no", None: "-"}[answer.unknown]
            self._print(answer.label, f"{answer.probability:.1%}", unknown, result.path)
        else:
            self._print("-", "-", "-", f"{result.path}: {result.error}")

    def _print(self, label: str, probability: str, unknown: str, path: str) -> None:
        label, path = _harmless(label), _harmless(path)
        padding = " " * (self._width - cell_len(label))
        print(f"{label}{padding}  {probability:>11}  {unknown:<7}  {path}", flush=True)


def _harmless(text: str) -> str:
    """A name's control characters must not steer the terminal."""
    return "".join(c if c >= " " and not "\x7f" <= c <= "\x9f" else ascii(c)[1:-1] for c in text)
