"""Each benchmark runs for real, briefly. Nothing here judges a speed."""

import json
import os
import re
import shutil
import time
from functools import partial
from io import BytesIO

import pytest
import torch
from PIL import Image

from fgvc.bundle.manifest import Difference
from fgvc.errors import FgvcError
from fgvc_bench.harness import scoring
from fgvc_bench.harness.client import process_pool
from fgvc_bench.harness.jobs import Job
from fgvc_bench.harness.uploads import uploads_from
from fgvc_bench.models.free import free_bundle
from fgvc_bench.models.subjects import Target
from fgvc_bench.report import Chart, Section, publish
from fgvc_bench.report.page import write_page
from fgvc_bench.suites import stress
from fgvc_bench.suites.gpu import prove_gpu
from fgvc_bench.suites.interfaces import measure_interfaces
from fgvc_bench.suites.latency import measure_latency
from fgvc_bench.suites.load import measure_feeding, measure_load
from fgvc_bench.suites.methods import Budget, compare_methods
from fgvc_bench.suites.scanning import measure_scanning
from fgvc_bench.suites.training import race_training
from tests.support import BACKBONE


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


def test_latency_stands_beside_eager(run_of, bundle_of):
    rows = measure_latency(
        run_of("dcl"), bundle_of("dcl"), [Target("cpu", "fp32")], [1, 2], 0.1
    ).rows
    assert [(row["Runtime"][:7], row["Batch"]) for row in rows] == [
        (name, batch) for batch in (1, 2) for name in ("PyTorch", "cpu fp3")
    ]
    assert all(0 < row["p50 ms"] <= row["p95 ms"] <= row["p99 ms"] for row in rows)
    assert rows[1]["Speed / eager"] == pytest.approx(rows[0]["p50 ms"] / rows[1]["p50 ms"])


@pytest.mark.slow
def test_load_drives_a_real_server_without_failures(bundle_of, birds):
    saturated, paced = measure_load(bundle_of("dcl"), "cpu", uploads_from(birds), [1], 0.6, 1)
    (row,) = saturated.rows
    offered = [at["Requests/s"] / row["Requests/s"] for at in paced.rows]
    assert offered == pytest.approx([0.25, 0.5, 0.75, 0.9], abs=0.1)
    assert not any(at["Failed"] for at in paced.rows)
    assert (row["Failed"], row["Workers"]) == (0, 1)
    ceiling = min(row["Bare model/s"], row["Decoding/s"])
    assert row["% of the slower"] == pytest.approx(100 * row["Requests/s"] / ceiling)


@pytest.mark.slow
def test_methods_scores_over_http_and_continues_where_it_stopped(birds, tmp_path, monkeypatch):
    monkeypatch.setattr("fgvc_bench.suites.methods._TIMING_SECONDS", 0.1)
    budget = Budget(birds, BACKBONE, 64, 1, "none")
    compare_methods(["baseline"], budget, tmp_path)
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*/model.*")}
    rows = compare_methods(["dcl"], budget, tmp_path)[0].rows
    assert [row["Method"] for row in rows] == ["baseline", "dcl"]
    assert all(row["Top-1 % over HTTP"] == pytest.approx(row["Training model"]) for row in rows)
    assert len(finished) == (4 if scoring.float_variant() == "fp16" else 3)
    assert finished == {path: path.stat().st_mtime_ns for path in finished}

    shutil.rmtree(tmp_path / "baseline/run")
    with pytest.raises(FgvcError, match="another model"):
        compare_methods(["baseline"], budget._replace(epochs=2), tmp_path)


def test_random_partners_are_drawn_from_all_classes(run_of, bundle_of, monkeypatch):
    pools, pair_up = [], scoring._pair_up
    monkeypatch.setattr(scoring, "_pair_up", lambda p, r: pools.append(len(p)) or pair_up(p, r))
    scores = scoring._score_pairs(run_of("pci").photos(), bundle_of("pci"))
    assert pools == [9] * scoring.PARTNER_DRAWS + [3] * 3
    assert next(iter(scores)) == "Random partner"


def test_a_banner_is_cut_off_before_a_photo_is_uploaded(run_of):
    photos = run_of("dcl").photos().model_copy(update={"banner": 20})
    assert Image.open(BytesIO(scoring._upload(photos, photos.photos[0]))).size == (320, 220)


def test_a_job_gives_its_result_or_its_fault_and_ends_at_the_deadline():
    jobs = [
        Job(partial(*call)) for call in ((pow, 2, 5), (int, "x"), (os._exit, 3), (time.sleep, 999))
    ]
    later = time.monotonic() + 60
    assert jobs[0].result(later) == 32
    with pytest.raises(FgvcError, match="ValueError"):
        jobs[1].result(later)
    with pytest.raises(FgvcError, match="code 3"):
        jobs[2].result(later)
    with pytest.raises(TimeoutError):
        jobs[3].result(time.monotonic() + 0.1)
    assert not jobs[3]._process.is_alive()


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_the_gpu_benchmark_names_what_is_missing(tmp_path):
    with pytest.raises(FgvcError, match=r"NVIDIA driver|\[gpu\]"):
        prove_gpu(tmp_path, BACKBONE, 64, 1)


@pytest.mark.slow
def test_a_stand_in_that_waits_is_fed_and_called_a_stand_in(bundle_of, birds):
    section = measure_feeding(bundle_of("dcl"), uploads_from(birds), [2], 0.3)
    assert section.notes[0].startswith("No GPU ran.")
    assert section.rows[0]["Requests/s"] > 0


def test_each_interface_is_timed(bundle_of, birds):
    steps, calls = measure_interfaces(bundle_of("dcl"), "cpu", uploads_from(birds), 0.2)
    assert all(row["ms"] > 0 for row in steps.rows[:2])  # Noise can turn the later two negative.
    assert [row["Photos/s"] > 0 for row in calls.rows] == [True] * 6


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


def test_training_races_a_plain_loop_and_scanning_is_timed(tmp_path, monkeypatch):
    monkeypatch.setattr("fgvc_bench.suites.training._SIZES", {"small": (200, 150)})
    (row,) = race_training(tmp_path, BACKBONE, 32, photos=32, rounds=1).rows
    assert row["Ratio"] == pytest.approx(row["fgvc, photos/s"] / row["Plain loop, photos/s"])
    (row,) = measure_scanning(tmp_path, 200).rows
    assert row["Files"] == len(list(tmp_path.glob("many/*/*.jpg"))) == 200


@pytest.mark.slow
def test_the_stress_benchmarks_count_what_they_claim(tmp_path):
    tiny = free_bundle(tmp_path / "tiny", 32)
    with process_pool(1) as pool:
        rows = stress.measure_endurance(pool, tiny, 1, tmp_path).rows
    assert [row["Workers"] for row in rows] == [1] * 5 + [2] * 5
    assert all(row["Requests, at least"] > 0 < row["Open files"] for row in rows)
    assert [row["Files"] for row in stress.measure_folders(tiny, 30, tmp_path).rows] == [3, 30]
    assert len((tmp_path / "30-files.csv").read_text().splitlines()) == 31
