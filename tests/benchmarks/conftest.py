import shutil

import pytest

from fgvc.bundle import Bundle
from fgvc_bench.harness.candidates import Setting
from fgvc_bench.harness.contest import Exported
from fgvc_bench.models.untrained import Model, untrained_bundle
from fgvc_export.exporting import Formats, export
from fgvc_train.training import train
from tests.support import BACKBONE, tiny_request


@pytest.fixture(scope="session")
def zoom(birds, made_once):
    """A tiny run that zooms, and its bundle. Tests must not change them."""

    def make(path):
        changes = {"resize": "zoom", "first_stage_epochs": 1}
        run = train(tiny_request("baseline", birds, path / "run", changes=changes))
        export(run, path / "bundle", Formats())

    folder = made_once("benchmarks/zoom", make)
    return Exported.open(folder / "run", folder / "bundle")


@pytest.fixture
def untrained_zoom(made_once, tmp_path):
    """A copy of a zoom bundle as the benchmarks make it, with its run beside it."""
    model = Model(BACKBONE, 96, "zoom")
    made = made_once("benchmarks/untrained", lambda p: untrained_bundle(p, "dcl", model, Formats()))
    return Bundle.open(shutil.copytree(made, tmp_path / "untrained") / "bundle")


@pytest.fixture
def one_setting(monkeypatch):
    monkeypatch.setattr("fgvc_bench.harness.candidates._grid", lambda _: [Setting(1, 4)])
