"""Loading the models and serving them, in one process or several."""

import logging
import os
import sys
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import ceil

from fgvc._support.machine import usable_cores
from fgvc._support.memory import spare_memory
from fgvc_serve.inference.host import Host, Loader
from fgvc_serve.inference.service import Service
from fgvc_serve.logs import start_logging
from fgvc_serve.memory import fitted
from fgvc_serve.processes.listening import bind, create_server, run_loop, url_of
from fgvc_serve.processes.supervisor import Supervisor
from fgvc_serve.settings import MIB, Settings

logger = logging.getLogger(__name__)

READY = "Ready on"
_SECONDS_TO_EXIT = 5
# With less, a worker would have no room to decode a phone's photo out of turn.
_BYTES_PER_WORKER = 1024 * MIB


def default_workers(host: Host, spare: float) -> int:
    """A model on the CPU needs the cores itself. A GPU needs most of them decoding for it."""
    if all(model.description.card.device == "cpu" for model in host.models.values()):
        return 1
    return max(1, min(16, usable_cores() - 2, int(spare / _BYTES_PER_WORKER)))


def announce(url: str, servers: str, settings: Settings) -> None:
    key = ' -H "Authorization: Bearer $FGVC_API_KEY"' if settings.access.api_key else ""
    logger.info("%s %s with %s. Open it in a browser, or try:", READY, url, servers)
    logger.info("  curl%s -F file=@photo.jpg %s/classify", key, url)


def serve(
    loaders: Mapping[str, Loader], address: tuple[str, int], workers: int | None, settings: Settings
) -> None:
    """Serve until SIGINT or SIGTERM, then finish what was accepted."""
    start_logging(settings.logging)
    _allow_all_open_files()
    host = Host(loaders)
    spare = spare_memory()
    workers = workers or default_workers(host, spare)
    listeners = bind(*address, workers)
    url = url_of(listeners[0])
    decoders = ceil(usable_cores() / workers)
    limits = fitted(settings.limits, spare, host.models.values(), workers, decoders)
    settings = replace(settings, limits=limits)

    ready = partial(announce, url, f"{workers} worker(s)", settings)
    if workers > 1:
        run_loop(Supervisor(host, settings, decoders).serve(listeners, ready))
    else:
        server = create_server(Service.beside(host, limits, decoders), settings.access)
        ready()
        run_loop(server.serve(listeners))
    # Python would wait for the thread of a batch that hangs.
    leave = threading.Timer(_SECONDS_TO_EXIT, os._exit, [1])
    leave.daemon = True
    leave.start()


def _allow_all_open_files() -> None:
    """Each connection takes one, and the usual soft limit is 1,024."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
