import os
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from fgvc.bundle import Bundle
from fgvc_bench.drawn import draw_birds
from fgvc_export.exporting import Formats, export
from fgvc_train.run import Run
from fgvc_train.training import train
from tests.support import photos_in, tiny_request

settings.register_profile("fgvc", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("fgvc")

# The tests run side by side, so thread pools, here and in commands, would only compete.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["FGVC_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """Gives the folder `name`, which the first test process to ask for it fills with `make`."""
    root = tmp_path_factory.getbasetemp()
    root = root if worker_id == "master" else root.parent

    def folder(name, make):
        path = root / name
        path.parent.mkdir(exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.with_suffix(".done").exists():
                shutil.rmtree(path, ignore_errors=True)
                make(path)
                path.with_suffix(".done").touch()
        return path

    return folder


@pytest.fixture(scope="session")
def birds(made_once):
    """Three drawn classes, with 12 training and 3 test photos each."""
    return made_once("birds", lambda path: draw_birds(path, train=12, test=3, classes=3))


@pytest.fixture(scope="session")
def run_of(birds, made_once):
    """A method's tiny finished run. Tests must not change it."""
    return lambda method: Run.open(
        made_once(f"runs/{method}", lambda path: train(tiny_request(method, birds, path)))
    )


@pytest.fixture(scope="session")
def bundle_of(run_of, made_once):
    """That run's bundle, with every float variant. Tests must not change it."""
    formats = Formats(fp16=True)
    return lambda method: Bundle.open(
        made_once(f"models/{method}", lambda path: export(run_of(method), path, formats))
    )


@pytest.fixture(scope="session")
def zoom_bundle(birds, made_once):
    """An RA-CNN, so its answers have regions of its own besides the zoom."""
    changes = {"resize": "zoom"}
    run = made_once(
        "runs/racnn-zoom", lambda path: train(tiny_request("racnn", birds, path, changes=changes))
    )
    return Bundle.open(
        made_once("models/racnn-zoom", lambda path: export(Run.open(run), path, Formats()))
    )


@pytest.fixture(scope="session")
def learned_run(birds, made_once):
    """A baseline that tells the drawn birds apart."""
    changes = {"epochs": 25, "lr": 3e-3, "head_lr_factor": 1}

    def make(path):
        train(tiny_request("baseline", birds, path, size=64, changes=changes))

    return Run.open(made_once("runs/learned", make))


@pytest.fixture(scope="session")
def real_data():
    if "FGVC_TEST_DATA" not in os.environ:
        pytest.skip("FGVC_TEST_DATA does not name a folder of real photos")
    return Path(os.environ["FGVC_TEST_DATA"])


@pytest.fixture(scope="session")
def uploads(birds):
    return [path.read_bytes() for path in photos_in(birds)]
