"""How the model's process hands models to a worker, at its start and on each reload."""

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, NamedTuple, TypeVar

from fgvc_serve.exchange import Exchange
from fgvc_serve.models import Description

T = TypeVar("T")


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


def in_own_thread(function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    """For a call that may block for ever: it takes no place in a pool, and delays no exit."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(function(*arguments))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)
