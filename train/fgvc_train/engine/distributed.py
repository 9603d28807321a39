"""The processes that train one model: a single one, or those that `torchrun` started.

Each computes its slice of every batch. Only the first reads and writes the run's folder, so several
machines need not share one.
"""

import atexit
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from fgvc.errors import FgvcError

T = TypeVar("T")

# The others wait this long for the first, which may be reading a million photos.
_PATIENCE = timedelta(days=1)


class Team:
    """Of one."""

    rank, size = 0, 1

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: object, *_: object) -> None:
        # Leaving the group in order would wait for peers that are waiting for this process.
        atexit.unregister(distributed.destroy_process_group)
        if self.size > 1 and not failure:
            atexit.register(distributed.destroy_process_group)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share_of(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every process's value, in order."""
        return [value]

    def ask_leader(self, function: Callable[[], T]) -> T:
        """Runs in the first process alone. All get its result, or its error."""
        return function()

    def ask_each(self, function: Callable[[], T]) -> T:
        """Runs in every process. If it fails in one, it fails in all."""
        return function()

    def replicate(self, module: nn.Module) -> nn.Module:
        """A module whose gradients are averaged over the team."""
        return module

    def without_exchange(self, replicated: nn.Module) -> AbstractContextManager[object]:
        return nullcontext()

    def align(self, module: nn.Module) -> None:
        """Give every process the first one's weights and statistics."""


class _Launched(Team):
    def __init__(self, on_cpu: bool) -> None:
        from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs

        self._accelerator = Accelerator(
            cpu=on_cpu,
            mixed_precision="no",  # `Device` does that, and also chooses it.
            device_placement=False,
            kwargs_handlers=[
                InitProcessGroupKwargs("gloo" if on_cpu else "nccl", timeout=_PATIENCE),
                # A phase need not reach every weight of its modules.
                DistributedDataParallelKwargs(find_unused_parameters=True),
            ],
        )
        self.rank, self.size = self._accelerator.process_index, self._accelerator.num_processes
        # Messages between the hosts, which need not wait for the GPUs.
        self._hosts: Any = distributed.new_group(backend="gloo", timeout=_PATIENCE)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, self._hosts)
        return values

    def ask_leader(self, function: Callable[[], T]) -> T:
        outcome: list[Any] = [self.ask_each(function if self.leads else lambda: None)]
        distributed.broadcast_object_list(outcome, 0, self._hosts)
        result: T = outcome[0]
        return result

    def ask_each(self, function: Callable[[], T]) -> T:
        failure: Exception | None = None
        try:
            result = function()
        except (FgvcError, OSError) as error:
            failure = error
        for anyones in filter(None, self.gather(failure)):
            raise anyones
        return result

    def replicate(self, module: nn.Module) -> nn.Module:
        self._accelerator.free_memory()  # It keeps the last phase's replica.
        replicated: nn.Module = self._accelerator.prepare_model(module)
        return replicated

    def without_exchange(self, replicated: nn.Module) -> AbstractContextManager[object]:
        return self._accelerator.no_sync(replicated)  # type: ignore[no-any-return]

    def align(self, module: nn.Module) -> None:
        for tensor in module.state_dict().values():
            dense = tensor.contiguous()
            distributed.broadcast(dense, 0)
            tensor.copy_(dense)


@cache
def assemble(place: torch.device) -> Team:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return Team()
    team = _Launched(place.type == "cpu")
    if not team.leads:
        logging.disable(logging.WARNING)
    return team
