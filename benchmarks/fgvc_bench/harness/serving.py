"""A real `fgvc-serve` process on loopback."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import psutil

from fgvc.errors import FgvcError
from fgvc_serve.processes.listening import READY

_SECONDS_TO_STOP = 30


class Server(NamedTuple):
    url: str
    workers: int
    start_up: float  # seconds
    process: "subprocess.Popen[bytes]"
    log: Path

    def family(self) -> list[psutil.Process]:
        process = psutil.Process(self.process.pid)
        return [process, *process.children(recursive=True)]

    def resident_megabytes(self) -> float:
        return float(sum(process.memory_info().rss for process in self.family()) / 1e6)


@contextmanager
def running_server(
    *arguments: object,
    port: int = 0,
    module: str = "fgvc_serve",
    environment: Mapping[str, str] = {},
) -> Iterator[Server]:
    command = [sys.executable, "-m", module, *map(str, arguments), "--port", str(port)]
    # The user's own settings, such as an API key, are not this server's.
    env = {k: v for k, v in os.environ.items() if not k.startswith("FGVC_")} | dict(environment)
    started = time.monotonic()
    # A file, so that the log costs what it would in use, and nobody has to keep reading it.
    with NamedTemporaryFile() as file, subprocess.Popen(command, stdout=file, env=env) as process:
        try:
            log = Path(file.name)
            while not (ready := re.search(rf"{READY} (\S+) with (\d+)", log.read_text())):
                if process.poll() is not None:
                    raise FgvcError(f"The server did not start. {log.read_text()}")
                time.sleep(0.01)
            yield Server(ready[1], int(ready[2]), time.monotonic() - started, process, log)
        finally:
            process.terminate()
            try:
                process.wait(_SECONDS_TO_STOP)
            except subprocess.TimeoutExpired:
                process.kill()
