import pytest

from fgvc_bench.harness.uploads import uploads_from
from fgvc_bench.suites.interfaces import measure_interfaces
from fgvc_bench.suites.load import measure_load, measure_simulated_gpu


@pytest.fixture(params=["crop", "zoom"])
def bundle(request, bundle_of):
    return bundle_of("dcl") if request.param == "crop" else request.getfixturevalue("zoom").bundle


@pytest.mark.slow
def test_load_drives_a_real_server_without_failures(bundle, birds):
    saturated, paced = measure_load(bundle, "cpu", uploads_from(birds), [1], 0.6, 1)
    (row,) = saturated.rows
    offered = [at["Requests/s"] / row["Requests/s"] for at in paced.rows]
    assert offered == pytest.approx([0.25, 0.5, 0.75, 0.9], abs=0.1)
    assert not any(at["Failed"] for at in paced.rows)
    assert (row["Failed"], row["Workers"]) == (0, 1)
    bound = min(row["Bare model/s"], row["Decoding/s"])
    assert row["% of the slower"] == pytest.approx(100 * row["Requests/s"] / bound)


@pytest.mark.slow
def test_a_stand_in_that_waits_is_fed_and_called_a_stand_in(bundle, birds):
    section = measure_simulated_gpu(bundle, uploads_from(birds), [2], 0.3)
    assert section.notes[0].startswith("No GPU ran.")
    assert section.rows[0]["Requests/s"] > 0


def test_each_interface_is_timed(bundle, birds):
    steps, calls = measure_interfaces(bundle, "cpu", uploads_from(birds), 0.2)
    assert all(row["ms"] > 0 for row in steps.rows[:2])  # Noise can turn the later two negative.
    assert [row["Photos/s"] > 0 for row in calls.rows] == [True] * 6
