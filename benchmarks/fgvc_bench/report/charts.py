"""A section's chart, as SVG."""

from collections import defaultdict

import numpy as np
from matplotlib.axes import Axes

from fgvc_bench.report.rendering import OTHERS, OURS, as_svg
from fgvc_bench.report.sections import Chart, Section, cell


def draw(section: Section) -> str:
    if (chart := section.chart) is None:
        return ""
    height = 0.9 + 0.4 * len(section.rows) if chart.kind == "bars" else 3.6
    return as_svg(lambda axes: _KINDS[chart.kind](axes, section, chart), (8, height))


def _bars(axes: Axes, section: Section, chart: Chart) -> None:
    names, values = ([row[key] for row in section.rows] for key in (chart.label, chart.x))
    colours = [OTHERS if name.startswith("LitServe") else OURS for name in names]
    axes.bar_label(axes.barh(names, values, color=colours), list(map(cell, values)), padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel(chart.x)


def _lines(axes: Axes, section: Section, chart: Chart) -> None:
    series = defaultdict(list)
    for row in section.rows:
        series[row[chart.label]].append(row)
    for name, rows in series.items():
        (line,) = axes.plot(*([row[key] for row in rows] for key in (chart.x, chart.y)), "o-")
        line.set_label(str(name))
        for row in rows if chart.note else ():
            point = row[chart.x], row[chart.y]
            axes.annotate(
                row[chart.note], point, (0, 6), textcoords="offset points", ha="center", size=8
            )
    axes.set(xlabel=chart.x, ylabel=chart.y)
    axes.margins(0.08, 0.12)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend(title=chart.label, loc="upper left", bbox_to_anchor=(1, 1))


def _distributions(axes: Axes, section: Section, chart: Chart) -> None:
    for name, quantiles in section.quantiles.items():
        axes.plot(quantiles, np.linspace(0, 100, len(quantiles)), label=name)
    axes.set(xlabel=chart.x, ylabel="% of calls at or below")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


_KINDS = {"bars": _bars, "lines": _lines, "distributions": _distributions}
