import pytest

from fgvc_bench.harness.targets import Target
from fgvc_bench.suites.latency import compare_with_compiled, measure_latency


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
def test_compiled_pytorch_is_compared(run_of, bundle_of):
    """On the CPU here."""
    ours, peer = compare_with_compiled(run_of("dcl"), bundle_of("dcl"), ["cpu"], 0.1, "cpu").rows
    assert ours["% of compiled"] == pytest.approx(100 * ours["Images/s"] / peer["Images/s"])
