"""Every report in a folder, as one HTML page that loads nothing else."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fgvc.errors import FgvcError
from fgvc.files import read_versioned, write_atomically
from fgvc_bench.charts import draw
from fgvc_bench.report import Report, cell

TITLES = {
    "peers": "Beside LitServe",
    "overhead": "DCL's zero overhead",
    "methods": "The methods",
    "latency": "Latency",
    "load": "Under load",
    "training": "Training",
    "gpu": "On a GPU",
}


def write_page(folder: Path) -> Path:
    paths = [path for name in TITLES if (path := folder / f"{name}.json").is_file()]
    if not paths:
        raise FgvcError(
            f"{folder} holds no reports. Run a benchmark such as `fgvc-bench latency` first, or "
            "name their folder with --out."
        )
    templates = Environment(
        loader=PackageLoader("fgvc_bench", "."), autoescape=True, undefined=StrictUndefined
    )
    reports = [read_versioned(path, Report, FgvcError) for path in paths]
    page = templates.get_template("page.html").render(
        reports=reports, titles=TITLES, draw=draw, cell=cell
    )
    write_atomically(folder / "report.html", page.encode())
    return folder / "report.html"
