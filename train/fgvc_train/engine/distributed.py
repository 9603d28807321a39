"""The processes that train one model: a single one, or those that `torchrun` started.

Each computes its slice of every batch. Only the main process, rank 0, reads and writes the run's
folder, so several machines need not share one.
"""

import atexit
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from fgvc.errors import FgvcError
from fgvc_train.engine.device import Device

T = TypeVar("T")

# The others wait this long for the main process, which may be reading a million photos.
_TIMEOUT = timedelta(days=1)


class ProcessGroup:
    """A group of one process. `_TorchrunGroup` does the same for several."""

    rank, size = 0, 1

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: object, *_: object) -> None:
        # After a failure, an orderly exit would wait for peers that are waiting for this process.
        atexit.unregister(distributed.destroy_process_group)
        if self.size > 1 and not failure:
            atexit.register(distributed.destroy_process_group)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, items: Sequence[T]) -> Sequence[T]:
        """This process's part of the items."""
        return items[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every process's value, in order of rank."""
        return [value]

    def on_main(self, function: Callable[[], T]) -> T:
        """Call it in the main process alone. All processes get its result, or its error."""
        return function()

    def on_all(self, function: Callable[[], T]) -> T:
        """Call it in every process. If it fails in one, it fails in all."""
        return function()

    def replicate(self, module: nn.Module) -> nn.Module:
        """Wrap a module so that its gradients are averaged over the processes."""
        return module

    def no_sync(self, replicated: nn.Module) -> AbstractContextManager[object]:
        """Within it, gradients accumulate in each process and are not averaged yet."""
        return nullcontext()

    def broadcast_state(self, module: nn.Module) -> None:
        """Give every process the main one's weights and buffers."""


class _TorchrunGroup(ProcessGroup):
    def __init__(self, device: Device) -> None:
        distributed.init_process_group("nccl" if device.is_gpu else "gloo", timeout=_TIMEOUT)
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._device_ids = [device.place.index] if device.is_gpu else None
        # Python objects travel between the CPUs, so that they need not wait for the GPUs.
        self._cpu_group: Any = distributed.new_group(backend="gloo", timeout=_TIMEOUT)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, self._cpu_group)
        return values

    def on_main(self, function: Callable[[], T]) -> T:
        outcome: list[Any] = [self.on_all(function if self.is_main else lambda: None)]
        distributed.broadcast_object_list(outcome, 0, self._cpu_group)
        result: T = outcome[0]
        return result

    def on_all(self, function: Callable[[], T]) -> T:
        failure: Exception | None = None
        try:
            result = function()
        except (FgvcError, OSError) as error:
            failure = error
        for first_failure in filter(None, self.gather(failure)):
            raise first_failure
        return result

    def replicate(self, module: nn.Module) -> nn.Module:
        # A phase's loss need not reach every weight of its modules.
        return DistributedDataParallel(module, self._device_ids, find_unused_parameters=True)

    def no_sync(self, replicated: nn.Module) -> AbstractContextManager[object]:
        return cast(DistributedDataParallel, replicated).no_sync()

    def broadcast_state(self, module: nn.Module) -> None:
        for tensor in module.state_dict().values():
            dense = tensor.contiguous()
            distributed.broadcast(dense, 0)
            tensor.copy_(dense)


@cache
def join_process_group(device: Device) -> ProcessGroup:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return ProcessGroup()
    group = _TorchrunGroup(device)
    if not group.is_main:
        logging.disable(logging.WARNING)
    return group


class Resources(NamedTuple):
    """What training runs on. A run does not record it, and may be resumed on other resources."""

    device: Device
    group: ProcessGroup
    # The number of passes in which each process computes its part of a batch.
    accumulate: int

    @property
    def slices(self) -> int:
        return self.group.size * self.accumulate
