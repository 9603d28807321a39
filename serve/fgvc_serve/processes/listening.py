"""Listening sockets, and uvicorn on them."""

import asyncio
import logging
import signal
import socket
import sys
from collections.abc import Coroutine
from typing import Any

import uvicorn
from uvicorn.loops.auto import auto_loop_factory

from fgvc.errors import FgvcError
from fgvc_serve.http.app import create_app
from fgvc_serve.http.connections import LimitedProtocol
from fgvc_serve.inference.service import Service
from fgvc_serve.settings import Access, Settings

logger = logging.getLogger(__name__)

READY = "Ready on"
_BACKLOG = 2048
# Longer than a load balancer's 60 s, so that it never reuses a connection as we close it.
KEEP_ALIVE_SECONDS = 75


def bind(host: str, port: int, count: int) -> list[socket.socket]:
    """A listening socket for each of `count` processes. Port 0 takes any free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        sole = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        if count == 1 or sys.platform != "linux":
            return [sole] * count
        # Linux spreads connections evenly only over separate sockets. Those would also share the
        # port with another server in silence, which the bind above has just ruled out.
        with sole:
            address = sole.getsockname()
        return [
            socket.create_server(address, family=family, backlog=_BACKLOG, reuse_port=True)
            for _ in range(count)
        ]
    except OSError as error:
        raise FgvcError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def announce(url: str, servers: str, settings: Settings) -> None:
    key = ' -H "Authorization: Bearer $FGVC_API_KEY"' if settings.access.api_key else ""
    logger.info("%s %s with %s. Open it in a browser, or try:", READY, url, servers)
    logger.info("  curl%s -F file=@photo.jpg %s/classify", key, url)


def create_server(service: Service, access: Access) -> uvicorn.Server:
    """From now on SIGTERM and Ctrl-C stop it gracefully, and the process then exits with 0."""
    config = uvicorn.Config(
        create_app(service, access),
        interface="asgi3",
        log_config=None,
        access_log=False,
        lifespan="off",
        http=LimitedProtocol,
        ws="none",
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=service.limits.shutdown_timeout,
    )
    server = uvicorn.Server(config)
    # uvicorn handles these while it runs, and raises them again once it has finished.
    for stop_signal in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop_signal, server.handle_exit)
    return server


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    """On the event loop that uvicorn would choose: uvloop, where it exists."""
    with asyncio.Runner(loop_factory=auto_loop_factory()) as runner:
        runner.run(main)
