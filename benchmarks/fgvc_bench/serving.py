"""A real `fgvc-serve` process on loopback."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fgvc.errors import FgvcError
from fgvc_serve.server import READY

_SECONDS_TO_STOP = 30


class Server(NamedTuple):
    url: str
    workers: int
    process: "subprocess.Popen[str]"


@contextmanager
def running_server(*arguments: object, port: int = 0) -> Iterator[Server]:
    command = [sys.executable, "-m", "fgvc_serve", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stdout or ():
                if ready := re.match(rf"{READY} (\S+) with (\d+)", line):
                    yield Server(ready[1], int(ready[2]), process)
                    return
            raise FgvcError("The server did not start. Its error is above.")
        finally:
            process.terminate()
            try:
                process.wait(_SECONDS_TO_STOP)
            except subprocess.TimeoutExpired:
                process.kill()
