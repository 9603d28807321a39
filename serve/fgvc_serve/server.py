"""Loading the models and serving them, in one process or several."""

import logging
from collections.abc import Mapping
from functools import partial
from math import ceil

from fgvc.machine import usable_cores
from fgvc_serve.hosting import Host, Loader
from fgvc_serve.listening import bind, create_server, run_loop, url_of
from fgvc_serve.logs import start_logging
from fgvc_serve.service import Service
from fgvc_serve.settings import Settings
from fgvc_serve.workers import Supervisor

logger = logging.getLogger(__name__)

READY = "Ready on"


def default_workers(host: Host) -> int:
    """A model on the CPU needs the cores itself. A GPU needs most of them decoding for it."""
    if all(model.description.card.device == "cpu" for model in host.models.values()):
        return 1
    return max(1, min(16, usable_cores() - 2))


def announce(url: str, servers: str, settings: Settings) -> None:
    key = ' -H "Authorization: Bearer $FGVC_API_KEY"' if settings.access.api_key else ""
    logger.info("%s %s with %s. Open it in a browser, or try:", READY, url, servers)
    logger.info("  curl%s -F file=@photo.jpg %s/classify", key, url)


def serve(
    loaders: Mapping[str, Loader], address: tuple[str, int], workers: int | None, settings: Settings
) -> None:
    """Serve until SIGINT or SIGTERM, then finish what was accepted."""
    start_logging(settings.logging)
    host = Host(loaders)
    workers = workers or default_workers(host)
    listeners = bind(*address, workers)
    url = url_of(listeners[0])
    decoders = ceil(usable_cores() / workers)

    ready = partial(announce, url, f"{workers} worker(s)", settings)
    if workers > 1:
        run_loop(Supervisor(host, settings, decoders).serve(listeners, ready))
        return
    server = create_server(Service.beside(host, settings.limits, decoders), settings.access)
    ready()
    run_loop(server.serve(listeners))
