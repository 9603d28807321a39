"""Each epoch's figures, as JSON, as CSV and for TensorBoard."""

import json
from io import BytesIO
from time import time

from fgvc._support.files import write_atomically
from fgvc._support.tables import write_csv
from fgvc_train.run import Run
from fgvc_train.run.checkpoint import History


def write_metrics(run: Run, history: History) -> None:
    """Each file is written whole, so that an epoch which a resumed run repeats stands once."""
    write_atomically(run.history_file, json.dumps(history, indent=1).encode())
    names = list(dict.fromkeys(name for row in history for name in row))
    rows = ([epoch, *map(row.get, names)] for epoch, row in enumerate(history, 1))
    write_csv(run.folder / "metrics.csv", ["epoch", *names], rows)
    _write_events(run, history)


def _write_events(run: Run, history: History) -> None:
    """A file for each epoch."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder = run.folder / "tensorboard"
    folder.mkdir(exist_ok=True)
    content = BytesIO()
    records = RecordWriter(content)
    epoch, now = len(history), time()
    event = Event(wall_time=now, step=epoch)
    for name, value in history[-1].items():
        event.summary.value.add(tag=name, simple_value=value)
    for record in Event(wall_time=now, file_version="brain.Event:2"), event:
        records.write(record.SerializeToString())
    write_atomically(folder / f"events.out.tfevents.{epoch:06}", content.getvalue())
