"""HTML pages and SVG charts, for benchmark and evaluation reports alike."""

import io
from collections.abc import Callable
from typing import Any

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS, OTHERS = "#1f6fb2", "#9aa7b1"
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "text.parse_math": False,  # Names stay text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def as_svg(plot: Callable[[Axes], None], inches: tuple[float, float]) -> str:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(inches, layout="constrained")
        plot(figure.subplots())
        file = io.StringIO()
        figure.savefig(
            file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return "<svg" + file.getvalue().partition("<svg")[2]


def render_page(package: str, **values: object) -> bytes:
    """Fill in the package's `page.html`, escaping every value."""
    loader = PackageLoader(package, ".")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return templates.get_template("page.html").render(values).encode()
