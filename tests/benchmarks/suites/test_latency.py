from functools import partial

import pytest

from fgvc_bench.harness.targets import Target
from fgvc_bench.suites.latency import compare_with_compiled, measure_latency


def test_latency_stands_beside_eager(run_of, bundle_of):
    cpu = Target("cpu", "fp32")
    (section,) = measure_latency(run_of("dcl"), bundle_of("dcl"), [cpu], [1, 2], 0.1)
    rows = section.rows
    assert [(row["Runtime"][:7], row["Batch"]) for row in rows] == [
        (name, batch) for batch in (1, 2) for name in ("PyTorch", "cpu fp3")
    ]
    assert all(0 < row["p50 ms"] <= row["p95 ms"] <= row["p99 ms"] for row in rows)
    assert rows[1]["Speed / eager"] == pytest.approx(rows[0]["p50 ms"] / rows[1]["p50 ms"])


def test_both_stages_of_a_zoom_are_timed(zoom):
    glance, full = measure_latency(*zoom, [Target("cpu", "fp32")], [1], 0.01)
    assert glance.title.endswith(f"{zoom.bundle.manifest.graphs['small'].size} px, the glance")
    assert full.title.endswith("128 px, the full model")


@pytest.mark.slow
def test_compiled_pytorch_is_compared(run_of, bundle_of, untrained_zoom):
    """On the CPU here."""
    compare = partial(compare_with_compiled, run_of("dcl"), runtimes=["cpu"], device_name="cpu")
    ours, peer = compare(bundle_of("dcl"), seconds=0.1, sent_on=25).rows
    assert ours["% of compiled"] == pytest.approx(100 * ours["Images/s"] / peer["Images/s"])

    section = compare(untrained_zoom, seconds=0.1, sent_on=25)
    glance, full, every, quarter, _ = (1 / row["Images/s"] for row in section.rows)
    assert (every, quarter) == pytest.approx((glance + full, glance + full / 4))
    assert section.rows[-1]["Engine"].endswith("128 px")
    assert "25 % go on" in section.notes[-1]
