"""Each epoch's metrics, as JSON, as CSV and for TensorBoard."""

import json
from typing import TYPE_CHECKING

from fgvc._support.files import write_atomically
from fgvc._support.tables import write_csv
from fgvc_train.run import Run
from fgvc_train.run.checkpoint import History

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class MetricsWriter:
    """An epoch that a resumed run repeats replaces its earlier record in every format."""

    def __init__(self, run: Run) -> None:
        self._run = run
        # Opened by the first write, which only the main process makes.
        self._tensorboard: SummaryWriter | None = None

    def write(self, history: History) -> None:
        folder, epoch = self._run.folder, len(history)
        write_atomically(self._run.history_file, json.dumps(history, indent=1).encode())
        names = list(dict.fromkeys(name for row in history for name in row))
        rows = ([number, *map(row.get, names)] for number, row in enumerate(history, 1))
        write_csv(folder / "metrics.csv", ["epoch", *names], rows)
        if self._tensorboard is None:
            # Imported late, since export loads this module too, and this can load TensorFlow.
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = SummaryWriter(folder / "tensorboard", purge_step=epoch)
        for name, value in history[-1].items():
            self._tensorboard.add_scalar(name, value, epoch)
        self._tensorboard.flush()

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()
