"""One graph on several devices, as one runtime."""

import logging
import threading
from collections.abc import Sequence
from itertools import zip_longest
from queue import SimpleQueue

from fgvc.bundle.agreement import Outputs
from fgvc.runtimes.base import Images, Runtime, RuntimeOptions

logger = logging.getLogger(__name__)


class Replicas(Runtime):
    """Each batch goes to the device that has had room for longest, so a slow one gets fewer."""

    def __init__(self, replicas: Sequence[Runtime]) -> None:
        first, self.replicas = replicas[0], replicas
        super().__init__(first.file, RuntimeOptions(max_batch=first.max_batch))
        self.name, self.lacks = first.name, first.lacks
        self.device = "; ".join(replica.device for replica in replicas)
        self.concurrency = sum(replica.concurrency for replica in replicas)
        self._healthy, self._retiring = set(replicas), threading.Lock()
        self._room: SimpleQueue[Runtime] = SimpleQueue()
        for turn in zip_longest(*([replica] * replica.concurrency for replica in replicas)):
            for replica in filter(None, turn):
                self._room.put(replica)

    def close(self) -> None:
        super().close()
        for replica in self.replicas:
            replica.close()

    def _run(self, inputs: Sequence[Images]) -> Outputs:
        while True:
            replica = self._room.get()
            try:
                if replica in self._healthy:
                    return replica.run(*inputs)
            except Exception:
                # A dead device fails at once, so it would have room for nearly every batch.
                with self._retiring:
                    if self._healthy == {replica}:
                        raise
                    self._healthy.discard(replica)
                logger.exception("%s failed, and gets no more batches.", replica.device)
            finally:
                if replica in self._healthy:
                    self._room.put(replica)
