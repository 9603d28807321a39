"""What is particular to OpenVINO. `test_runtimes.py` holds it to the shared contract."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fgvc
from fgvc.bundle import agreement
from fgvc.bundle.probes import probe_images
from fgvc.runtimes import openvino
from fgvc.runtimes.base import RuntimeOptions
from fgvc.runtimes.selection import unavailable
from fgvc_export.checks import budget
from fgvc_export.exporting import Formats, export
from tests.support import SIZE

if reason := unavailable("openvino", RuntimeOptions()):
    pytest.skip(reason, allow_module_level=True)

needs_bf16 = pytest.mark.skipif(not openvino.has_bf16(), reason="this CPU has no bf16")
IMAGES = probe_images(2, SIZE, SIZE)


def on_cpu(bundle, **options):
    return fgvc.load(getattr(bundle, "folder", bundle), device="cpu", **options).runtime


@needs_bf16
def test_auto_takes_verified_bf16_and_fp32_stays_fp32(bundle_of):
    bundle = bundle_of("dcl")
    fastest, exact = on_cpu(bundle), on_cpu(bundle, variant="fp32")
    assert str(fastest) == "bf16 on the openvino runtime (cpu)"
    assert str(exact) == "fp32 on the openvino runtime (cpu)"
    assert ("openvino", "bf16") in {(r.runtime, r.variant) for r in bundle.manifest.verifications}
    expected = on_cpu(bundle, runtime="cpu").run(IMAGES)["embedding"]
    errors = [np.abs(r.run(IMAGES)["embedding"] - expected).max() for r in (exact, fastest)]
    assert errors[0] < 1e-5 < 1e-4 < errors[1]


@needs_bf16
def test_a_cpu_without_bf16_serves_fp32(bundle_of, monkeypatch, caplog):
    bundle = bundle_of("dcl")
    monkeypatch.setattr(openvino, "has_bf16", lambda: False)
    assert str(on_cpu(bundle)) == "fp32 on the openvino runtime (cpu)"
    assert "no bf16 instructions" in caplog.text


def test_bf16_that_fails_verification_is_left_out(run_of, tmp_path, monkeypatch):
    monkeypatch.setitem(agreement.TOLERANCE, "bf16", 1e-6)
    bundle = export(run_of("dcl"), tmp_path / "out", Formats())
    assert on_cpu(bundle).file.precision == "fp32"
    with pytest.raises(fgvc.BundleError, match=r"no bf16 variant.*--variant fp32"):
        on_cpu(bundle, variant="bf16")


def test_a_graph_that_zooms_stays_in_fp32(bundle_of):
    assert str(on_cpu(bundle_of("racnn"))) == "fp32 on the openvino runtime (cpu)"


def test_a_file_that_export_did_not_run_on_it_is_checked_at_the_start(
    bundle_of, tmp_path, monkeypatch, caplog
):
    folder = shutil.copytree(bundle_of("dcl").folder, tmp_path / "dcl")
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"verifications": []}))
    assert on_cpu(folder, variant="fp32").name == "openvino"
    sound = openvino.OpenVinoRuntime._run
    monkeypatch.setattr(
        openvino.OpenVinoRuntime,
        "_run",
        lambda self, inputs: sound(self, [255 - np.array(inputs[0])]),
    )
    assert on_cpu(folder, variant="fp32").name == "cpu"
    assert "disagrees with the FP32 graph" in caplog.text


def test_int8_is_served_only_where_it_keeps_the_budget(learned_run, tmp_path, monkeypatch):
    sound = budget._run_all

    def wrong_on_openvino(*arguments):
        return [
            v._replace(full=-v.full) if v.runtime.name == "openvino" else v
            for v in sound(*arguments)
        ]

    monkeypatch.setattr(budget, "_run_all", wrong_on_openvino)
    bundle = export(learned_run, tmp_path / "out", Formats(int8=True, max_drop=20))
    assert str(on_cpu(bundle)) == "int8 on the cpu runtime (cpu)"


def test_an_interrupted_batch_spoils_no_later_one(bundle_of):
    class Interrupting(list):
        def __getitem__(self, row):
            if row == 1:
                raise KeyboardInterrupt
            return super().__getitem__(row)

    runtime = on_cpu(bundle_of("dcl"), threads=2)
    expected = runtime.run(IMAGES)["logits"]
    for _ in range(10):
        with pytest.raises(KeyboardInterrupt):
            runtime.run(Interrupting(IMAGES))
        for _ in range(runtime.concurrency):
            np.testing.assert_array_equal(runtime.run(IMAGES)["logits"], expected)


@pytest.mark.slow
def test_the_first_calls_of_a_process_may_come_from_several_threads(bundle_of):
    """Without care, about one process in eight deadlocks."""
    program = f"""
import fgvc, numpy, sys, threading
runtime = fgvc.load(sys.argv[1], runtime="openvino").runtime
images, together = numpy.zeros((2, {SIZE}, {SIZE}, 3), "uint8"), threading.Barrier(2)
sys.setswitchinterval(1e-6)
for _ in range(2):
    threading.Thread(target=lambda: (together.wait(), runtime.run(images))).start()
"""
    for _ in range(20):
        subprocess.run(
            [sys.executable, "-c", program, bundle_of("dcl").folder], timeout=60, check=True
        )


def test_auto_goes_on_if_the_library_is_broken(bundle_of, monkeypatch):
    monkeypatch.setattr(openvino, "_core", lambda: 1 / 0)
    assert on_cpu(bundle_of("dcl")).name == "cpu"


def test_its_telemetry_never_starts_and_nothing_is_written(bundle_of, tmp_path):
    """A stand-in records what would be sent. OpenVINO's plain import is the control."""

    def sends(program):
        lines = [
            "import sys, unittest.mock as mock; sender = mock.MagicMock()",
            "sys.modules['openvino_telemetry'] = sender",
            "sys.modules['openvino_telemetry.backend'] = sender",
            program,
            "print(bool(sender.mock_calls))",
        ]
        environment = {"HOME": str(tmp_path), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        words = [sys.executable, "-c", "\n".join(lines)]
        return subprocess.check_output(words, env=environment, text=True).strip()

    folder = str(bundle_of("dcl").folder)
    assert sends(f"import fgvc; fgvc.load({folder!r}, runtime='openvino')") == "False"
    assert not list(tmp_path.iterdir())
    assert sends("import openvino") == "True"
