"""The one training loop.

Every random draw is seeded by its step, so a resumed run equals an uninterrupted one.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, nullcontext, suppress
from datetime import timedelta
from functools import partial
from time import monotonic

import numpy as np
import torch
from torch import Tensor, nn

from fgvc._support.progress import progress_bar
from fgvc_train.data import PhotoSet
from fgvc_train.data.feed import Batch, Draw, Feed
from fgvc_train.engine.distributed import Resources
from fgvc_train.engine.evaluation import accuracies
from fgvc_train.engine.interrupts import InterruptFlag, deferred_interrupts
from fgvc_train.engine.schedule import Step, create_optimizer, plan, set_rates
from fgvc_train.engine.warm_start import warm_start
from fgvc_train.errors import DivergedError
from fgvc_train.methods.base import Method, Phase, Tensors
from fgvc_train.run import Run
from fgvc_train.run.checkpoint import Progress, read_checkpoint, restore, save_checkpoint
from fgvc_train.run.metrics import MetricsWriter
from fgvc_train.run.tensors import save_tensors

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 120
# A checkpoint waits until training has taken this many times as long as the last one did.
_WORK_PER_SAVE = 20
# Reading a loss makes the host wait for the GPU.
_STEPS_BETWEEN_CHECKS = 50
_SPEED = "photos_per_second"


class _Objective(nn.Module):
    """A phase's losses as a forward pass, which is what DistributedDataParallel wraps."""

    def __init__(self, phase: Phase) -> None:
        super().__init__()
        self.trained, self.losses = nn.ModuleList(phase.modules), phase.losses

    def forward(self, batch: Batch) -> Tensors:
        losses = self.losses(batch)
        return {name: value if name == "loss" else value.detach() for name, value in losses.items()}


class Trainer:
    """Keeps the last epoch's weights, so that the validation photos stay unbiased for export."""

    def __init__(self, run: Run, model: Method, photos: PhotoSet, resources: Resources) -> None:
        self.run, self.model, self.recipe = run, model, run.config.recipe
        self.device, self.group, self.accumulate = resources
        model.to(self.device.place, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.feed = Feed(
            photos,
            run.config,
            model.normalise,
            self.device,
            slices=resources.slices,
            glance_size=model.glance_size,
        )
        self.labels = self.feed.labels("train")
        first_epoch = self._epoch_batches(0)
        model.note_sampling(torch.tensor(self.labels)[torch.tensor(first_epoch).flatten()])
        self.epoch_length = len(first_epoch)
        phases = model.phases()
        self.steps = plan(phases, self.recipe.epochs * self.epoch_length)
        self.epochs = math.ceil(len(self.steps) / self.epoch_length)
        self.optimizers = {phase.name: create_optimizer(phase, self.recipe) for phase in phases}
        half = self.device.precision == torch.half
        self.scaler = torch.GradScaler(self.device.place.type, enabled=half)
        self.progress, self.done = Progress(), 0
        self.metrics = MetricsWriter(run)
        self._terms: dict[str, list[Tensor]] = defaultdict(list)
        self._saved_at, self._save_took = monotonic(), 0.0
        # Whether the state is one that an uninterrupted run also reaches, and is unsaved.
        self._can_save = False

    def train(self) -> None:
        resumed = self._resume()
        with deferred_interrupts() as stop, closing(self.metrics):
            self.feed.check_interrupt = stop.raise_if_set
            if self.recipe.warm_start and not resumed:
                self._warm_start()
            try:
                self._train(stop)
            except BaseException:
                if self._can_save and self.group.is_main:
                    with suppress(DivergedError):
                        self._save()
                raise
            self.group.on_main(self._save_model)

    def _resume(self) -> bool:
        checkpoint = self.group.on_main(partial(read_checkpoint, self.run.checkpoint_file))
        if checkpoint is None:
            return False
        tensors, self.progress = checkpoint
        restore(tensors, self.model, self.optimizers)
        if self.progress.loss_scale:
            self.scaler.load_state_dict(self.progress.loss_scale)
        self.done = self.progress.step or len(self.progress.history) * self.epoch_length
        logger.info("Resuming after step %d of %d.", self.done, len(self.steps))
        return True

    def _warm_start(self) -> None:
        logger.info("Fitting the head on the frozen backbone.")
        warm_start(self.model, self.feed, self.group)
        self.group.on_main(self._save)

    def _train(self, stop: InterruptFlag) -> None:
        first, started = self.done, monotonic()
        batches = self.feed.augmented(self._draws(first))
        with closing(batches):  # type: ignore[type-var]
            for epoch in range(len(self.progress.history), self.epochs):
                self._train_epoch(epoch, batches, stop)
                self._end_epoch()
                pace = (monotonic() - started) / max(1, self.done - first)
                self._log_epoch(pace * (len(self.steps) - self.done))

    def _train_epoch(self, epoch: int, batches: Iterator[Batch], stop: InterruptFlag) -> None:
        end, entered = min((epoch + 1) * self.epoch_length, len(self.steps)), False
        with progress_bar() as bar:
            task = bar.add_task(f"Epoch {epoch + 1}/{self.epochs}", total=len(self.steps))
            while self.done < end:
                step, due = self.steps[self.done], self._save_is_due(_SECONDS_BETWEEN_SAVES)
                stops, dues = zip(*self.group.gather((bool(stop), due)), strict=True)
                if any(stops):
                    raise KeyboardInterrupt
                if dues[0]:
                    self.group.on_main(self._save)
                if step.begins_phase or not entered:
                    self._enter_phase(step)
                    entered = True
                self._step(step, batches)
                if self.done % _STEPS_BETWEEN_CHECKS == 0:
                    self._collect_losses()
                bar.update(task, completed=self.done)

    def _epoch_batches(self, epoch: int) -> list[list[int]]:
        return self.model.batches(self.labels, np.random.default_rng([self.run.config.seed, epoch]))

    def _draws(self, first_step: int) -> Iterator[Draw]:
        for epoch in range(first_step // self.epoch_length, self.epochs):
            for step, batch in enumerate(self._epoch_batches(epoch), epoch * self.epoch_length):
                if step >= first_step:
                    slices = self.model.slices(batch, self.feed.slices)
                    for number in self.group.shard(range(len(slices))):
                        yield Draw(slices[number], (step, 1 + number))

    def _enter_phase(self, step: Step) -> None:
        phase = step.phase
        self.model.eval().requires_grad_(False)
        if step.begins_phase:
            self.group.broadcast_state(self.model)
            self._collect_losses()
            self.progress.sums.pop("loss", None)  # The phases' losses are not comparable.
            if phase.prepare:
                with torch.no_grad():
                    phase.prepare(self.feed)
                self.group.broadcast_state(self.model)
        for module in phase.modules:
            module.train()
        for param_group in self.optimizers[phase.name].param_groups:
            for weight in param_group["params"]:
                weight.requires_grad_(True)
        self._objective = self.group.replicate(_Objective(phase))

    def _step(self, step: Step, batches: Iterator[Batch]) -> None:
        started, optimizer = monotonic(), self.optimizers[step.phase.name]
        set_rates(optimizer, step, self.recipe)
        numbers = self.group.shard(range(self.feed.slices))
        slices = [next(batches) for _ in numbers]
        self._can_save = False  # A forward pass already moves the batch norms' statistics.
        for number, batch in zip(numbers, slices, strict=True):
            self.device.seed(hash((self.run.config.seed, self.done, number)))
            is_last = number == numbers[-1]
            with nullcontext() if is_last else self.group.no_sync(self._objective):
                with self.device.autocast():
                    losses = self._objective(batch)
                self.scaler.scale(losses["loss"] / self.accumulate).backward()
            for name, value in losses.items():
                self._terms[name].append(value.detach().float())
        self.scaler.step(optimizer)
        self.scaler.update()
        optimizer.zero_grad()
        self._add(_SPEED, self.feed.slices * len(batch.labels), monotonic() - started)
        self.done += 1
        self._can_save = True

    def _add(self, name: str, amount: float, count: float) -> None:
        before = self.progress.sums.get(name, (0, 0))
        self.progress.sums[name] = before[0] + amount, before[1] + count

    def _collect_losses(self, alone: bool = False) -> None:
        own = {name: (torch.stack(v).sum().item(), len(v)) for name, v in self._terms.items()}
        self._terms.clear()
        for sums in [own] if alone else self.group.gather(own):
            for name, (amount, count) in sums.items():
                self._add(name, amount, count)
        self._require_finite(self.progress.sums.get("loss", (0, 0))[0])

    def _end_epoch(self) -> None:
        self._collect_losses()
        self.group.broadcast_state(self.model)
        last = len(self.progress.history) + 1 == self.epochs
        if last:
            self.model.eval().requires_grad_(False)
            with torch.no_grad():
                self.model.finish(self.feed)
        shard = self.group.shard(range(len(self.feed.photos.split("val"))))
        scores = accuracies(self.model, self.feed.plain("val", shard), self.group)
        self._require_finite(scores["top1"])
        row = {name: amount / count for name, (amount, count) in self.progress.sums.items()}
        history = [*self.progress.history, row | {f"val_{n}": v for n, v in scores.items()}]
        self.group.on_main(partial(self.metrics.write, history))
        self.progress = Progress(history=history)
        self.group.on_main(lambda: self._save() if self._save_is_due(0) and not last else None)

    def _save_is_due(self, least_seconds: float) -> bool:
        return monotonic() - self._saved_at > max(least_seconds, _WORK_PER_SAVE * self._save_took)

    def _save(self) -> None:
        started, self._can_save = monotonic(), False
        self._collect_losses(alone=True)
        # The last step's damage does not show in any loss yet.
        self._require_finite(sum(w.detach().abs().max() for w in self.model.parameters()).item())  # type: ignore[union-attr]
        self.progress.step, self.progress.loss_scale = self.done, self.scaler.state_dict()
        save_checkpoint(self.run.checkpoint_file, self.model, self.optimizers, self.progress)
        self._saved_at = monotonic()
        self._save_took = self._saved_at - started

    def _save_model(self) -> None:
        save_tensors(self.run.weights_file, self.model.state_dict())
        self.run.checkpoint_file.unlink(missing_ok=True)

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            self._can_save = False
            raise DivergedError(
                f"Training diverged to NaN or infinity in epoch {len(self.progress.history) + 1}. "
                "Train again in a new folder, with a lower learning rate such as "
                f"--lr {self.recipe.lr / 10:g}."
            )

    def _log_epoch(self, seconds_left: float) -> None:
        row, phase = self.progress.history[-1], self.steps[self.done - 1].phase
        logger.info(
            "Epoch %d/%d%s: loss %.3f, validation top-1 %.1f %%, %.1f photos/s, %s left",
            len(self.progress.history),
            self.epochs,
            f" ({phase.name})" if len(self.optimizers) > 1 else "",
            row["loss"],
            row["val_top1"],
            row[_SPEED],
            timedelta(seconds=round(seconds_left)),
        )
