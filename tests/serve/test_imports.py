"""Imports run one way: the command, then processes, http, inference and the shared modules."""

import re
from pathlib import Path

import pytest

import fgvc_serve

ROOT = Path(fgvc_serve.__file__).parent
LAYERS = ["cli", "processes", "http", "inference", "logs", "metrics", "errors", "settings"]


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_a_layer_imports_none_above_it(layer):
    paths = [*ROOT.glob(f"{layer}.py"), *ROOT.glob(f"{layer}/**/*.py")]
    above = "|".join(LAYERS[: LAYERS.index(layer)])
    upward = re.compile(rf"fgvc_serve(\.| import .*)({above})\b")
    assert paths
    assert [path.name for path in paths if upward.search(path.read_text())] == []
