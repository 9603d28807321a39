"""The servers that `fgvc-bench peers` compares, each with the settings to try for it."""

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
from typing import Any, NamedTuple

from fgvc._support.files import write_record
from fgvc._support.machine import usable_cores
from fgvc.bundle import MANIFEST_FILE, Bundle
from fgvc.errors import FgvcError
from fgvc.runtimes.base import RuntimeOptions
from fgvc.runtimes.selection import unavailable
from fgvc_bench.harness.client import status_of
from fgvc_bench.harness.litserve_peer import Peer
from fgvc_bench.harness.serving import running_server
from fgvc_serve.processes.listening import bind
from fgvc_train.backbones import create_backbone
from fgvc_train.run import Run

_SECONDS_TO_START = 120


class Setting(NamedTuple):
    workers: int
    batch: int


class Candidate(NamedTuple):
    name: str
    start: Callable[[Any], AbstractContextManager[str]]  # setting -> the server's address
    settings: Sequence[Setting | None]
    # A candidate before it, whose best setting it takes without trials of its own.
    tuned_as: "Candidate | None" = None


def fgvc_server(name: str, bundle: Bundle, *flags: str) -> Candidate:
    """With the workers and batches that a user gets. Only its peers are tuned."""

    @contextmanager
    def start(_: None) -> Iterator[str]:
        with running_server(bundle.folder, *flags) as server:
            yield server.url

    return Candidate(name, start, [None])


def first_stage_alone(bundle: Bundle, folder: Path) -> Bundle:
    """A copy of the bundle whose first stage answers every photo."""
    shutil.copytree(bundle.folder, folder)
    manifest = bundle.manifest.with_threshold(-1).model_copy(update={"calibrations": ()})
    write_record(folder / MANIFEST_FILE, manifest)
    return Bundle.open(folder)


def litserve(name: str, peer: Peer) -> Candidate:
    return Candidate(name, partial(_running_peer, peer), _grid(peer))


def pytorch_peer(run: Run) -> Peer:
    config = run.config
    if (resize := config.preprocessing.resize) in ("pad", "zoom"):
        raise FgvcError(
            f"The run in {run.folder} was trained with --resize {resize}, which the peer cannot "
            "do. Use a run trained with --resize crop."
        )
    pretrained = create_backbone(config.backbone, config.size).network.pretrained_cfg
    return Peer(
        engine="pytorch",
        model=run.folder,
        labels=config.labels,
        preprocessing=config.preprocessing,
        mean=pretrained["mean"],
        std=pretrained["std"],
    )


def stub_peer(bundle: Bundle) -> Peer:
    return Peer(
        engine="nothing",
        model=bundle.folder,
        labels=bundle.manifest.labels,
        preprocessing=bundle.manifest.preprocessing,
        mean=(0, 0, 0),
        std=(1, 1, 1),
    )


def file_peer(peer: Peer, file: Path, precision: str | None = None) -> Candidate:
    """The strongest on a CPU: OpenVINO on one of a bundle's files, where it is installed."""
    has_openvino = not unavailable("openvino", RuntimeOptions())
    engine, name = ("openvino", "OpenVINO") if has_openvino else ("onnxruntime", "ONNX Runtime")
    changes = {"engine": engine, "model": file, "precision": precision, "draft": True}
    return litserve(f"LitServe + {name}", peer.model_copy(update=changes))


def nvjpeg_peer(run: Run, device: str = "cuda") -> Candidate:
    """The strongest on a GPU."""
    peer = pytorch_peer(run).model_copy(update={"engine": "nvjpeg", "device": device})
    return litserve("LitServe + nvJPEG + PyTorch", peer)


def _grid(peer: Peer) -> list[Setting]:
    if peer.device == "cuda":
        return [Setting(workers, 32) for workers in (2, 4)]
    return [Setting(workers, batch) for workers in sorted({1, usable_cores()}) for batch in (1, 4)]


@contextmanager
def _running_peer(peer: Peer, setting: Setting) -> Iterator[str]:
    with bind("127.0.0.1", 0, 1)[0] as free:
        port = free.getsockname()[1]
    with TemporaryDirectory() as scratch:
        settings = Path(scratch, "peer.json")
        settings.write_text(peer.model_copy(update=setting._asdict()).model_dump_json())
        process = subprocess.Popen(
            [sys.executable, "-m", "fgvc_bench.harness.litserve_peer", settings, str(port)],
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
