import json
import re

import pytest
import torch

from fgvc.bundle.manifest import Difference
from fgvc.errors import FgvcError
from fgvc_bench.report.page import write_page
from fgvc_bench.report.sections import Chart, Section, publish


def test_a_report_has_the_machine_exact_json_and_text_that_stays_text(tmp_path):
    publish("trial", [Section(title="T", rows=[{"Name": "a|<b>\n", "ms": 1.23456}])], tmp_path)
    stored, text = (
        json.loads((tmp_path / "trial.json").read_text()),
        (tmp_path / "trial.md").read_text(),
    )
    assert stored["sections"][0]["rows"][0]["ms"] == 1.23456
    assert "| a\\|&lt;b> | 1.23 |" in text
    assert f"torch {torch.__version__.partition('+')[0]}" in text
    assert "cores" in stored["machine"]["CPU"]


def test_the_page_draws_every_report_loads_nothing_and_keeps_names_as_text(tmp_path):
    with pytest.raises(FgvcError, match="holds no reports"):
        write_page(tmp_path)
    name = "<script>$a_$</script>"
    rows = [{"Name": name, "x": 1.0, "y": 2.0, "Change": Difference(points=1, low=-2, high=3)}]
    charts = [
        Chart(kind=kind, x="x", y="y", label="Name", note="Name")
        for kind in ("bars", "lines", "distributions")
    ]
    sections = [
        Section(title=name, rows=rows, chart=chart, quantiles={name: [1, 2]}) for chart in charts
    ]
    publish("load", sections, tmp_path)
    page = write_page(tmp_path).read_text()
    assert page.count("<svg") == page.count("+1.0 (-2.0 to +3.0)") == 3
    assert "<script" not in page
    assert page.count("&lt;script&gt;$a_$") >= 9
    assert not re.search(r'(src|href)="(?!#|data:)', page)
