"""The one training loop."""

import json
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta

import numpy as np
import torch
from torch import Tensor

from fgvc.files import write_atomically
from fgvc_train.checkpoint import History, load_checkpoint, save_checkpoint
from fgvc_train.data import PhotoSet
from fgvc_train.device import Device
from fgvc_train.errors import RunError
from fgvc_train.evaluation import accuracies
from fgvc_train.feed import Batch, Draw, Feed
from fgvc_train.methods.base import Method, Phase
from fgvc_train.progress import progress_bar
from fgvc_train.run import Run, save_tensors
from fgvc_train.schedule import Step, create_optimizer, plan, set_rates

logger = logging.getLogger(__name__)


class Trainer:
    """Keeps the last epoch's weights, so that the validation photos stay unbiased for export."""

    def __init__(self, run: Run, model: Method, photos: PhotoSet, device: Device) -> None:
        self.run, self.device, self.recipe = run, device, run.config.recipe
        self.model = model
        model.to(device.place, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.feed = Feed(photos, run.config, model.normalise, device)
        self.labels = self.feed.labels("train")
        self.epoch_length = len(self._epoch_batches(0))
        phases = model.phases()
        self.steps = plan(phases, self.recipe.epochs * self.epoch_length)
        self.epochs = math.ceil(len(self.steps) / self.epoch_length)
        self.optimizers = {phase.name: create_optimizer(phase, self.recipe) for phase in phases}
        self.scaler = torch.GradScaler(device.place.type, enabled=device.precision == torch.half)
        self.history: History = []
        if run.checkpoint_file.is_file():
            self.history = load_checkpoint(run.checkpoint_file, model, self.optimizers)
            logger.info("Resuming after epoch %d.", len(self.history))

    def train(self) -> None:
        first_epoch, started = len(self.history), time.monotonic()
        batches = self.feed.augmented(self._draws(first_epoch))
        with progress_bar() as bar:
            done = first_epoch * self.epoch_length
            task = bar.add_task("Training", total=len(self.steps), completed=done)
            for epoch in range(first_epoch, self.epochs):
                # Seeded per epoch, so that a resumed run draws what an unbroken one would.
                torch.manual_seed(self.run.config.seed * 1_000_003 + epoch)
                epoch_started, photos = time.monotonic(), 0
                terms: dict[str, list[Tensor]] = defaultdict(list)
                steps = self.steps[epoch * self.epoch_length :][: self.epoch_length]
                for position, (step, batch) in enumerate(zip(steps, batches, strict=False)):
                    if step.begins_phase or position == 0:
                        self._enter(step.phase, prepare=step.begins_phase)
                        terms.pop("loss", None)  # The phases' losses are not comparable.
                        bar.update(task, description=f"Epoch {epoch + 1}/{self.epochs}")
                    for name, value in self._step(step, batch).items():
                        terms[name].append(value.detach().float())
                    photos += len(batch.labels)
                    bar.advance(task)
                row = {name: torch.stack(values).mean().item() for name, values in terms.items()}
                row["photos_per_second"] = photos / (time.monotonic() - epoch_started)
                self._end_epoch(row)
                pace = (time.monotonic() - started) / (epoch + 1 - first_epoch)
                self._log_epoch(steps[-1].phase, pace * (self.epochs - epoch - 1))
        save_tensors(self.run.weights_file, self.model.state_dict())
        self.run.checkpoint_file.unlink(missing_ok=True)

    def _epoch_batches(self, epoch: int) -> list[list[int]]:
        return self.model.batches(self.labels, np.random.default_rng([self.run.config.seed, epoch]))

    def _draws(self, first_epoch: int) -> Iterator[Draw]:
        for epoch in range(first_epoch, self.epochs):
            for step, indices in enumerate(self._epoch_batches(epoch), epoch * self.epoch_length):
                yield Draw(indices, step)

    def _enter(self, phase: Phase, prepare: bool) -> None:
        self.model.eval().requires_grad_(False)
        if prepare and phase.prepare:
            with torch.no_grad():
                phase.prepare(self.feed)
        for module in phase.modules:
            module.train().requires_grad_(True)

    def _step(self, step: Step, batch: Batch) -> dict[str, Tensor]:
        optimizer = self.optimizers[step.phase.name]
        set_rates(optimizer, step, self.recipe)
        with self.device.autocast():
            losses = step.phase.losses(batch)
        self.scaler.scale(losses["loss"]).backward()
        self.scaler.step(optimizer)
        self.scaler.update()
        optimizer.zero_grad()
        return losses

    def _end_epoch(self, row: dict[str, float]) -> None:
        self._require_finite(row["loss"])
        last = len(self.history) + 1 == self.epochs
        if last:
            self.model.eval().requires_grad_(False)
            with torch.no_grad():
                self.model.finish(self.feed)
        scores = accuracies(self.model, self.feed.plain("val"))
        self._require_finite(scores["top1"])
        self.history.append(row | {f"val_{name}": score for name, score in scores.items()})
        write_atomically(self.run.history_file, json.dumps(self.history, indent=1).encode())
        if not last:
            save_checkpoint(self.run.checkpoint_file, self.model, self.optimizers, self.history)

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise RunError(
                f"Training diverged to NaN or infinity in epoch {len(self.history) + 1}. Train "
                f"again in a new folder, with a lower rate such as --lr {self.recipe.lr / 10:g}."
            )

    def _log_epoch(self, phase: Phase, seconds_left: float) -> None:
        row = self.history[-1]
        logger.info(
            "Epoch %d/%d%s: loss %.3f, validation top-1 %.1f %%, %.0f photos/s, %s left",
            len(self.history),
            self.epochs,
            f" ({phase.name})" if len(self.optimizers) > 1 else "",
            row["loss"],
            row["val_top1"],
            row["photos_per_second"],
            timedelta(seconds=round(seconds_left)),
        )
