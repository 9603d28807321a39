"""Loading the models and serving them, in one process or several."""

import os
import sys
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import ceil

from fgvc._support.machine import usable_cores
from fgvc._support.memory import spare_memory
from fgvc_serve.inference.repository import Loader, LocalService, ModelRepository
from fgvc_serve.logs import start_logging
from fgvc_serve.processes.listening import announce, bind, create_server, run_loop, url_of
from fgvc_serve.processes.memory import fit_limits
from fgvc_serve.processes.workers import Supervisor
from fgvc_serve.settings import MIB, Settings

_SECONDS_TO_EXIT = 5
# With less, a worker would have no room to decode a phone's photo as an ordinary image.
_BYTES_PER_WORKER = 1024 * MIB


def default_workers(repository: ModelRepository, spare: float) -> int:
    """A model on the CPU needs the cores itself. A GPU needs most of them decoding for it."""
    if all(model.card.device == "cpu" for model in repository.models.values()):
        return 1
    return max(1, min(16, usable_cores() - 2, int(spare / _BYTES_PER_WORKER)))


def serve(
    loaders: Mapping[str, Loader], address: tuple[str, int], workers: int | None, settings: Settings
) -> None:
    """Serve until SIGINT or SIGTERM, then finish what was accepted."""
    start_logging(settings.logging)
    _allow_all_open_files()
    repository = ModelRepository(loaders)
    spare = spare_memory()
    workers = workers or default_workers(repository, spare)
    listeners = bind(*address, workers)
    url = url_of(listeners[0])
    decoders = ceil(usable_cores() / workers)
    limits = fit_limits(settings.limits, spare, repository.models.values(), workers, decoders)
    settings = replace(settings, limits=limits)

    ready = partial(announce, url, f"{workers} worker(s)", settings)
    if workers > 1:
        run_loop(Supervisor(repository, settings, decoders).serve(listeners, ready))
    else:
        server = create_server(LocalService(repository, limits, decoders), settings.access)
        ready()
        run_loop(server.serve(listeners))
    # Python would wait for the thread of a batch that hangs.
    exit_timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [1])
    exit_timer.daemon = True
    exit_timer.start()


def _allow_all_open_files() -> None:
    """Each connection takes one, and the usual soft limit is 1,024."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
