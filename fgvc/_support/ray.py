"""What serving and classifying on a Ray cluster share."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import ray
from ray.exceptions import AuthenticationError

from fgvc.classifier import Classifier
from fgvc.errors import FgvcError


class Share(NamedTuple):
    """Of a node, for one copy of a model."""

    cpus: int
    gpus: float

    def load(self, loader: Callable[..., Classifier]) -> Classifier:
        # Named, so that a reserved GPU is never left unused, and no other is taken.
        return loader(threads=self.cpus, device="cuda" if self.gpus else "cpu")

    def places(self) -> int:
        """How many of it the cluster's nodes hold now."""
        needs = {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})
        return sum(
            min(int(node["Resources"].get(name, 0) / amount) for name, amount in needs.items())
            for node in ray.nodes()
            if node["Alive"]
        )


@contextmanager
def connected(address: str, share: Share) -> Iterator[None]:
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except AuthenticationError as error:
        raise FgvcError(
            f"The Ray cluster at '{address}' and this machine do not share a token. Copy the "
            "head's ~/.ray/auth_token to the same place here. If the cluster was started with "
            "RAY_AUTH_MODE=disabled, set that here too."
        ) from error
    except (ConnectionError, ValueError) as error:
        raise FgvcError(
            f"No Ray cluster answers at '{address}'. Name its address, or start one with "
            "`ray get-auth-token --generate` and `ray start --head --disable-usage-stats`."
        ) from error
    try:
        if not share.places():
            raise FgvcError(
                f"No node of the cluster has {share.cpus} CPU(s) and {share.gpus:g} GPU. Add one, "
                "or lower --cpus or --gpus."
            )
        yield
    finally:
        ray.shutdown()
