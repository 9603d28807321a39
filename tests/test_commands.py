"""The commands as a user types them."""

import subprocess
import sys

import pytest

from tests.support import command


@pytest.mark.parametrize(
    ("stage", "arguments", "missing", "extras"),
    [
        ("train", ["--method", "dcl", "--data", "."], "torch", "train"),
        ("export", ["--method", "dcl"], "onnx", "export,cpu"),
        ("serve", ["bundle"], "uvicorn", "serve,cpu"),
        ("bench", ["latency"], "torch", "bench,cpu"),
        ("bench.evaluation", ["bundle", "--data", "."], "jinja2", "eval,cpu"),
    ],
)
def test_a_missing_extra_names_the_install_command(stage, arguments, missing, extras):
    program = f"import sys; sys.modules['{missing}'] = None; import fgvc_{stage}.__main__"
    result = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 1
    install = f'Run `pip install ".[{extras}]"` in the fgvc checkout.'
    assert result.stderr == f"Error: {missing} is not installed. {install}\n"


@pytest.mark.parametrize("fault", ["overwritten each other", "files are missing"])
def test_a_spoilt_onnx_runtime_names_the_fix(bundle_of, tmp_path, fault):
    """Stand-ins for what pip leaves after installing both packages, and after removing one."""
    if fault == "files are missing":
        (tmp_path / "onnxruntime.py").touch()
    else:
        for name in "onnxruntime", "onnxruntime_gpu":
            (tmp_path / f"{name}-1.0.dist-info").mkdir()
    result = command("serve", bundle_of("dcl").folder, cwd=tmp_path)
    assert result.stderr.startswith("Error: ")
    assert fault in result.stderr
    assert "pip uninstall onnxruntime onnxruntime-gpu" in result.stderr
