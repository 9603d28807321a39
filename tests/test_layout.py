"""Imports run only as docs/architecture.md allows, and `--help` loads nothing heavy."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = {
    Path(p).name: ROOT / p
    for p in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
}
MAY_IMPORT = {
    "fgvc": set(),
    "fgvc_train": {"fgvc"},
    "fgvc_export": {"fgvc", "fgvc_train"},
    "fgvc_serve": {"fgvc"},
    "fgvc_bench": set(FOLDERS),
}


def importers(package):
    """Each top-level module that the package imports anywhere -> the files that do."""
    found = {}
    for path in FOLDERS[package].rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in [getattr(node, "module", None) or alias.name for alias in node.names]:
                    found.setdefault(name.partition(".")[0], set()).add(path)
    return found


@pytest.mark.parametrize("package", FOLDERS)
def test_a_stage_imports_only_the_stages_that_it_may(package):
    assert importers(package).keys() & FOLDERS.keys() <= MAY_IMPORT[package] | {package}


def test_serving_needs_torch_and_ray_only_in_their_own_files():
    library, server = importers("fgvc"), importers("fgvc_serve")
    assert {path.parent.name for path in library["torch"]} == {"torch"}
    assert "torch" not in server
    assert {path.name for path in library["ray"] | server["ray"]} == {"ray.py"}


@pytest.mark.parametrize(("name", "entry"), PROJECT["project"]["scripts"].items())
def test_help_gives_examples_without_the_heavy_libraries(name, entry):
    module, function = entry.split(":")
    absent = dict.fromkeys(["numpy", "torch", "pydantic", "onnxruntime", "fastapi", "PIL"])
    program = f"import sys; sys.modules |= {absent}; from {module} import {function} as f; f()"
    result = subprocess.run(
        [sys.executable, "-c", program, "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert f"  {name}" in result.stdout.partition("Examples:")[2]
