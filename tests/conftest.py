import os
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from fgvc_bench.drawn import draw_birds
from fgvc_export.exporting import Formats, export
from fgvc_train.training import train
from tests.support import tiny_request

settings.register_profile("fgvc", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("fgvc")


@pytest.fixture(scope="session")
def birds(tmp_path_factory):
    """Three drawn classes, with 12 training and 3 test photos each."""
    root = tmp_path_factory.mktemp("birds")
    draw_birds(root, train=12, test=3, classes=3)
    return root


@pytest.fixture(scope="session")
def run_of(birds, tmp_path_factory):
    """A method's tiny finished run, made once. Tests must not change it."""
    runs = tmp_path_factory.mktemp("runs")
    return cache(lambda method: train(tiny_request(method, birds, runs / method)))


@pytest.fixture(scope="session")
def bundle_of(run_of, tmp_path_factory):
    """That run's bundle, with every float variant. Tests must not change it."""
    models = tmp_path_factory.mktemp("models")
    formats = Formats(fp16=True, torch=True)
    return cache(lambda method: export(run_of(method), models / method, formats))


@pytest.fixture(scope="session")
def learned_run(birds, tmp_path_factory):
    """A baseline that tells the drawn birds apart."""
    changes = {"epochs": 25, "lr": 3e-3, "head_lr_factor": 1}
    folder = tmp_path_factory.mktemp("learned")
    return train(tiny_request("baseline", birds, folder, size=64, changes=changes))


@pytest.fixture(scope="session")
def real_data():
    if "FGVC_TEST_DATA" not in os.environ:
        pytest.skip("FGVC_TEST_DATA does not name a folder of real photos")
    return Path(os.environ["FGVC_TEST_DATA"])
