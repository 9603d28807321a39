"""Every report in a folder, as one HTML page that loads nothing else."""

from pathlib import Path

from fgvc._support.files import read_versioned
from fgvc.errors import FgvcError
from fgvc_bench.report.charts import draw
from fgvc_bench.report.files import write_outputs
from fgvc_bench.report.rendering import render_page
from fgvc_bench.report.sections import Report, cell

TITLES = {
    "peers": "Beside LitServe",
    "overhead": "DCL's zero overhead",
    "framing": "Far, wide and tall photos",
    "methods": "The methods",
    "latency": "Latency",
    "load": "Under load",
    "stress": "Under stress",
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
    reports = [read_versioned(path, Report, FgvcError) for path in paths]
    page = render_page(__package__, reports=reports, titles=TITLES, draw=draw, cell=cell)
    write_outputs(folder, {"report.html": page})
    return folder / "report.html"
