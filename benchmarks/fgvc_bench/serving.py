"""A real `fgvc-serve` process on loopback."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fgvc.errors import FgvcError
from fgvc_serve.server import READY

_SECONDS_TO_STOP = 30


class Server(NamedTuple):
    url: str
    workers: int
    start_up: float  # seconds
    process: "subprocess.Popen[str]"


@contextmanager
def running_server(
    *arguments: object, port: int = 0, module: str = "fgvc_serve"
) -> Iterator[Server]:
    command = [sys.executable, "-m", module, *map(str, arguments), "--port", str(port)]
    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stdout or ():
                if ready := re.match(rf"{READY} (\S+) with (\d+)", line):
                    yield Server(ready[1], int(ready[2]), time.monotonic() - started, process)
                    return
            raise FgvcError("The server did not start. Its error is above.")
        finally:
            process.terminate()
            try:
                process.wait(_SECONDS_TO_STOP)
            except subprocess.TimeoutExpired:
                process.kill()
