"""A benchmark's results, as JSON for programs and as Markdown for people."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from fgvc._support.files import Record
from fgvc.bundle.manifest import SMALL_GRAPH, Difference, Manifest
from fgvc_bench.harness.timing import Ratio
from fgvc_bench.report.files import write_outputs
from fgvc_bench.report.hardware import describe_machine


class Chart(BaseModel):
    """How a section is drawn. All but `kind` are headings of its columns."""

    kind: Literal["bars", "lines", "distributions"]
    x: str
    y: str = ""
    label: str = ""  # names a bar or a line
    note: str = ""  # stands beside each point


class Section(BaseModel):
    """One table. A row's keys are its column headings, and its numbers stay unrounded."""

    title: str
    notes: list[str] = []
    rows: list[dict[str, Any]] = []
    verdict: str | None = None
    chart: Chart | None = None
    quantiles: dict[str, list[float]] = {}  # evenly spaced, for a chart of distributions

    @property
    def headings(self) -> list[str]:
        return list(dict.fromkeys(heading for row in self.rows for heading in row))

    def markdown(self) -> str:
        blocks = [f"## {self.title}", *self.notes, _table(self.headings, self.rows)]
        if self.verdict:
            blocks.append(f"**Verdict: {self.verdict}.**")
        return "\n\n".join(block for block in blocks if block)


class Report(Record):
    format_version: int = 1
    benchmark: str
    time: datetime
    machine: dict[str, str]
    sections: list[Section]

    def markdown(self) -> str:
        facts = {"Time": f"{self.time:%Y-%m-%d %H:%M} UTC"} | self.machine
        head = "\n".join(f"- {name}: {value}" for name, value in facts.items())
        sections = (section.markdown() for section in self.sections)
        return "\n\n".join([f"# fgvc-bench {self.benchmark}", head, *sections]) + "\n"


def network_of(manifest: Manifest) -> str:
    """For a section's title."""
    network = f"{manifest.backbone} at {manifest.preprocessing.size} px"
    if manifest.glances:
        return f"{network} after a glance at {manifest.graphs[SMALL_GRAPH].size} px"
    return network


def report_files(benchmark: str) -> tuple[str, str]:
    return f"{benchmark}.json", f"{benchmark}.md"


def publish(benchmark: str, sections: Sequence[Section], folder: Path) -> None:
    """Print the report and write it to `folder`."""
    report = Report(
        benchmark=benchmark,
        time=datetime.now(UTC),
        machine=describe_machine(),
        sections=list(sections),
    )
    print("\n" + report.markdown())
    contents = report.model_dump_json(indent=2) + "\n", report.markdown()
    write_outputs(
        folder, dict(zip(report_files(benchmark), map(str.encode, contents), strict=True))
    )
    print(f"Written to {folder / benchmark}.md and .json")


def _table(headings: list[str], rows: list[dict[str, Any]]) -> str:
    if not rows:
        return ""
    lines = [headings, *([_escaped(row.get(heading)) for heading in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _escaped(value: object) -> str:
    # Users' names, such as those of parts, must stay text.
    return cell(value).replace("|", "\\|").replace("<", "&lt;")


def cell(value: object) -> str:
    if isinstance(value, dict):  # An interval, as it is read back from JSON.
        value = (Difference if "points" in value else Ratio)(**value)
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else " ".join(str(value).split())
