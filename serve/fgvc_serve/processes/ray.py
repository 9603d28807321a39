"""The same application on Ray Serve. Each node must see the bundles under the same paths."""

import asyncio
import signal
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from fgvc._support.machine import usable_cores
from fgvc._support.memory import spare_memory
from fgvc._support.ray import Share, connected
from fgvc.classifier import Classifier
from fgvc.errors import FgvcError
from fgvc_serve.errors import RequestError, overloaded
from fgvc_serve.http.app import create_app
from fgvc_serve.inference.repository import LocalService, ModelRepository
from fgvc_serve.logs import start_logging
from fgvc_serve.metrics import exposition, label_metrics
from fgvc_serve.processes.listening import KEEP_ALIVE_SECONDS, announce, bind, url_of
from fgvc_serve.processes.memory import fit_limits
from fgvc_serve.settings import Settings

Loaders = Mapping[str, Callable[..., Classifier]]

_NAME = "fgvc"
# Requests in progress for each replica, above which more replicas start.
_TARGET_ON_CPU, _TARGET_ON_GPU = 8, 48
# Requests that find no replica, and whose whole bodies a proxy holds meanwhile.
_MAX_IN_PROXY = 64
_SECONDS_FOR_METRICS = 5
# Of a node's memory. Ray's object store may take the rest.
_FOR_REPLICAS = 0.7
_QUIET = {"enable_access_log": False}  # Each replica logs its requests itself.
# A proxy would fill its own node's replicas to their limit before it sent anything to others.
_ANY_NODE = {f"RAY_SERVE_PROXY_PREFER_LOCAL_{place}_ROUTING": "0" for place in ("NODE", "AZ")}


class Replica:
    def __init__(self, loaders: Loaders, share: Share, settings: Settings) -> None:
        start_logging(settings.logging)
        repository = ModelRepository(
            {name: partial(share.load, load) for name, load in loaders.items()}
        )
        spare = spare_memory(_FOR_REPLICAS * min(1, share.cpus / usable_cores()))
        limits = fit_limits(settings.limits, spare, repository.models.values(), 1, share.cpus)
        self._service = _ReplicaService(repository, limits, share.cpus)
        self._access, self._id = settings.access, serve.get_replica_context().replica_id.unique_id

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return create_app(self._service, self._access, send_id=False)

    async def reload(self, name: str) -> None:
        await self._service.reload_locally(name)

    async def metrics(self) -> tuple[str, bytes]:
        return self._id, exposition()

    async def check_health(self) -> None:
        """Ray replaces a replica for which this keeps raising."""
        await self._service.require_ready()


class _ReplicaService(LocalService):
    """Whichever replica is asked, reloading and metrics concern them all."""

    async def reload_locally(self, name: str) -> None:
        await super().reload(name)

    async def reload(self, name: str) -> None:
        outcomes = await _on_every_replica("reload", name)
        if failures := [getattr(outcome, "cause", outcome) for outcome in outcomes if outcome]:
            first = failures[0]
            cause = first.detail if isinstance(first, RequestError) else "The replica stopped."
            detail = f"The reload failed on {len(failures)} of {len(outcomes)} replica(s). {cause}"
            raise RequestError(409, "reload_failed", detail)

    async def metrics(self) -> bytes:
        try:
            found = await asyncio.wait_for(_on_every_replica("metrics"), _SECONDS_FOR_METRICS)
        except TimeoutError:
            raise overloaded("A replica does not answer.") from None
        alive = dict(outcome for outcome in found if not isinstance(outcome, Exception))
        return await asyncio.to_thread(label_metrics, "replica", alive)


async def _on_every_replica(method: str, *arguments: object) -> list[Any]:
    everyone = serve.get_deployment_handle(_NAME, _NAME).broadcast(method, *arguments)
    return list(await everyone.results_async(return_exceptions=True))


def serve_on_cluster(
    loaders: Loaders,
    address: tuple[str, int],
    settings: Settings,
    cluster: str,
    share: Share,
    replicas: tuple[int, int | None],
) -> None:
    """Serves until SIGINT or SIGTERM. With no maximum, the replicas may fill the cluster."""
    start_logging(settings.logging)
    with connected(cluster, share):
        if serve.status().proxies:
            raise FgvcError(
                "Ray Serve already runs on this cluster, so --host and --port would be ignored. "
                "Stop it with `serve shutdown`, or use another cluster."
            )
        with bind(*address, 1)[0] as trial:
            url, (host, port) = url_of(trial), trial.getsockname()[:2]
        fewest, most = replicas[0], replicas[1] or max(replicas[0], share.places())
        deployment = serve.deployment(
            serve.ingress()(Replica),
            name=_NAME,
            ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus},
            # Above a replica's own limit, so that clients get our 503 rather than Ray's.
            max_ongoing_requests=2 * settings.limits.max_queue + 16,
            max_queued_requests=_MAX_IN_PROXY,
            backpressure_config={"retry_after_s": 1},
            autoscaling_config={
                "min_replicas": fewest,
                "max_replicas": most,
                "target_ongoing_requests": _TARGET_ON_GPU if share.gpus else _TARGET_ON_CPU,
                "look_back_period_s": 12,
                "upscale_delay_s": 3,
            },
            graceful_shutdown_timeout_s=settings.limits.shutdown_timeout,
            max_constructor_retry_count=3,
            logging_config=_QUIET,
        )
        stop = threading.Event()
        try:
            serve.start(
                proxy_location="EveryNode" if host in ("0.0.0.0", "::") else "HeadOnly",
                http_options={
                    "host": host,
                    "port": port,
                    "keep_alive_timeout_s": KEEP_ALIVE_SECONDS,
                },
                logging_config=_QUIET,
                controller_options={"runtime_env": {"env_vars": _ANY_NODE}},
            )
            try:
                serve.run(deployment.bind(loaders, share, settings), name=_NAME)
            except RuntimeError as error:
                cause = str(error).strip().splitlines()[-1]
                raise FgvcError(f"The replicas did not start. {cause}") from error
            for stop_signal in signal.SIGINT, signal.SIGTERM:
                signal.signal(stop_signal, lambda *_: stop.set())
            announce(url, f"{fewest} to {most} replica(s)", settings)
            stop.wait()
        finally:
            serve.delete(_NAME)
            if not serve.status().applications:
                serve.shutdown()
