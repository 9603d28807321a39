"""How the model's process hands models to a worker, at its start and on each reload."""

import os
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import NamedTuple

from fgvc_serve.inference.model import Description
from fgvc_serve.processes.shared_memory import Exchange


class Offer(NamedTuple):
    description: Description
    exchanges: dict[str, Exchange]  # by graph


def send_offers(orders: Connection, offers: Sequence[Offer]) -> None:
    """Gives away their file descriptors, and waits for the worker's receipt."""
    exchanges = [exchange for offer in offers for exchange in offer.exchanges.values()]
    descriptors = [number for exchange in exchanges for number in exchange.descriptors]
    try:
        orders.send(offers)
        for number in descriptors:
            send_handle(orders, number, 0)  # Only Windows needs the process's id.
    finally:
        for number in descriptors:
            os.close(number)
    orders.recv()


def receive_offers(orders: Connection) -> list[Offer]:
    offers: list[Offer] = orders.recv()
    for _, exchanges in offers:
        for graph, exchange in exchanges.items():
            descriptors = recv_handle(orders), recv_handle(orders)
            exchanges[graph] = exchange._replace(descriptors=descriptors)
    return offers
