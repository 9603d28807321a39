import csv
import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fgvc_train.run import Run
from fgvc_train.run.metrics import MetricsWriter


def test_metrics_reach_a_spreadsheet_and_tensorboard(run_of):
    run = run_of("dcl")
    history = json.loads(run.history_file.read_text())
    with (run.folder / "metrics.csv").open(encoding="utf-8-sig") as file:
        rows = [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(file)]
    assert rows == [{"epoch": epoch} | row for epoch, row in enumerate(history, 1)]
    board = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert {event.step: event.value for event in board.Scalars("loss")} == pytest.approx(
        {1: history[0]["loss"], 2: history[1]["loss"]}
    )


def test_tensorboard_shows_an_epoch_that_was_repeated_only_once(tmp_path):
    run, first = Run(tmp_path, None), {"loss": 4}
    interrupted, resumed = MetricsWriter(run), MetricsWriter(run)
    interrupted.write([first])
    interrupted.write([first, {"loss": 3}])
    interrupted.close()
    # TensorBoard reads files in the order of their names, which start with the second of writing.
    next(tmp_path.glob("tensorboard/*")).rename(tmp_path / "tensorboard/events.out.tfevents.0")
    resumed.write([first, {"loss": 2}])
    resumed.close()
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("loss")] == [(1, 4), (2, 2)]
