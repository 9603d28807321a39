"""The servers that `peers` compares, each with the settings that it may choose from."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import NamedTuple

import cpuinfo
import torch
from onnxruntime.quantization import QuantType, quantize_static

from fgvc.bundle import MANIFEST_FILE, Bundle
from fgvc.errors import FgvcError
from fgvc.files import write_record
from fgvc.machine import usable_cores
from fgvc_bench.client import status_of
from fgvc_bench.litserve_peer import Peer
from fgvc_bench.serving import running_server
from fgvc_export.int8 import CALIBRATION_PHOTOS, without_advice
from fgvc_export.modules import FromPixels
from fgvc_export.writers import trace, write_onnx
from fgvc_serve.listening import bind
from fgvc_train.backbone import create_backbone
from fgvc_train.run import Run

_SECONDS_TO_START = 120


class Setting(NamedTuple):
    workers: int
    batch: int


class Contender(NamedTuple):
    name: str
    start: Callable[[Setting], AbstractContextManager[str]]  # gives the server's address
    settings: Sequence[Setting]  # With none, it takes those of the race's first contender.


def fgvc_server(name: str, bundle: Bundle, *flags: str) -> Contender:
    @contextmanager
    def start(setting: Setting) -> Iterator[str]:
        chosen = "--workers", setting.workers, "--max-batch", setting.batch
        with running_server(bundle.folder, "--runtime", "cpu", *chosen, *flags) as server:
            yield server.url

    return Contender(name, start, _grid())


def first_stage_alone(bundle: Bundle, folder: Path) -> Bundle:
    """A copy that sends nothing on."""
    shutil.copytree(bundle.folder, folder)
    manifest = bundle.manifest.model_copy(update={"cascade_threshold": -1, "calibrations": ()})
    write_record(folder / MANIFEST_FILE, manifest)
    return Bundle.open(folder)


def litserve(name: str, peer: Peer) -> Contender:
    return Contender(name, partial(_running_peer, peer), _grid())


def pytorch_peer(run: Run) -> Peer:
    config = run.config
    if config.preprocessing.resize == "pad":
        raise FgvcError("The peer cannot pad photos. Use a run trained with --resize crop.")
    pretrained = create_backbone(config.backbone, config.size).network.pretrained_cfg
    return Peer(
        engine="pytorch",
        model=run.folder,
        labels=config.labels,
        preprocessing=config.preprocessing,
        mean=pretrained["mean"],
        std=pretrained["std"],
    )


def free_peer(bundle: Bundle) -> Peer:
    return Peer(
        engine="nothing",
        model=bundle.folder,
        labels=bundle.manifest.labels,
        preprocessing=bundle.manifest.preprocessing,
        mean=(0, 0, 0),
        std=(1, 1, 1),
    )


def int8_peer(run: Run, path: Path) -> Peer:
    """The run's network, quantised as ONNX Runtime's guide advises for this CPU."""
    peer, photos = pytorch_peer(run), run.photos()
    module = FromPixels(torch.nn.Identity(), run.load_model().deploy()).eval()
    example = (torch.zeros(2, 3, run.config.size, run.config.size),)
    write_onnx(trace(module, example), ["image"], list(module(*example)), path)
    train, prepare = photos.split("train"), peer.transform()
    batches = (
        {"image": prepare((photos.root / photo.path).read_bytes())[None].numpy()}
        for photo in train[:: max(1, len(train) // CALIBRATION_PHOTOS)]
    )
    with without_advice():
        quantize_static(
            path,
            path,
            SimpleNamespace(get_next=lambda: next(batches, None)),
            op_types_to_quantize=["Conv", "Relu", "MaxPool", "Add", "MatMul"],
            extra_options={"MatMulConstBOnly": True},
            per_channel=True,
            reduce_range=not any("vnni" in flag for flag in cpuinfo.get_cpu_info()["flags"]),
            activation_type=QuantType.QUInt8,
        )
    return peer.model_copy(update={"engine": "onnxruntime", "model": path})


def _grid() -> list[Setting]:
    return [Setting(workers, batch) for workers in sorted({1, usable_cores()}) for batch in (1, 4)]


@contextmanager
def _running_peer(peer: Peer, setting: Setting) -> Iterator[str]:
    with bind("127.0.0.1", 0, 1)[0] as free:
        port = free.getsockname()[1]
    with TemporaryDirectory() as scratch:
        settings = Path(scratch, "peer.json")
        settings.write_text(peer.model_copy(update=setting._asdict()).model_dump_json())
        process = subprocess.Popen(
            [sys.executable, "-m", "fgvc_bench.litserve_peer", settings, str(port)],
            env=os.environ | {"TMPDIR": scratch},  # for its sockets
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + _SECONDS_TO_START
            while not _is_healthy(url := f"http://127.0.0.1:{port}"):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise FgvcError("LitServe did not start. Its error is above.")
                time.sleep(0.1)
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _is_healthy(url: str) -> bool:
    try:
        return status_of(url, "/health") == 200
    except OSError:
        return False
