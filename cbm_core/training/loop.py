"""The training loop. It knows no method's name, and nothing of Ray or MLflow."""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from torch import Tensor

from cbm_core.batch import Batch, BatchSource
from cbm_core.config import RunConfig
from cbm_core.errors import LOWER_RATE, Diverged, Interrupted, Stopped, UserError
from cbm_core.evaluation.metrics import Metrics, cost, evaluate, selection_metric
from cbm_core.events import Emit, Notice, Point, Progress
from cbm_core.interruptions import StopRequest
from cbm_core.models.method import Method
from cbm_core.ranks import Ranks
from cbm_core.schema import Schema
from cbm_core.storage.tensor_files import Tensors, are_finite, snapshot
from cbm_core.training.checkpoint_writer import CheckpointWriter
from cbm_core.training.checkpoints import Checkpoint, Checkpoints, Cursor
from cbm_core.training.meter import Meter
from cbm_core.training.optimization import learning_rate
from cbm_core.training.stepper import Stepper

# Epochs on stored features can be shorter than a checkpoint's write.
MOST_TIME_ON_CHECKPOINTS = 0.05
UNSHOWN = (
    "concept_f1",
    "concept_macro_f1",
    "concept_auc",
    "top5_accuracy",
    "calibration_error",
)  # to keep an epoch on one line


@dataclass(frozen=True)
class Splits:
    schema: Schema
    train: BatchSource
    val: BatchSource | None
    has_fixed_rows: bool = False  # whether all training images have the same number of annotation rows
    class_weights: Tensor | None = None


class Loop:
    def __init__(
        self,
        method: Method[Any],
        config: RunConfig,
        data: Splits,
        checkpoints: Checkpoints,
        ranks: Ranks,
        emit: Emit,
        stop_request: StopRequest | None = None,
    ) -> None:
        self.method, self.config, self.data = method, config, data
        self.checkpoints, self.ranks, self.emit = checkpoints, ranks, emit
        self.stop_request = stop_request or StopRequest()
        self.metric = selection_metric(config, data.schema, method.predictor) if data.val else None
        self.stepper = Stepper(method, config, ranks, data.has_fixed_rows)
        self.writer = writer = CheckpointWriter(checkpoints)
        self.stepper.optimizer.register_step_pre_hook(lambda *_: writer.wait_for_snapshot())
        self.meter = Meter(ranks)
        self.cursor = Cursor()
        self.best: Tensors = {}
        self.epochs, self.steps_per_epoch = config.epochs, len(data.train)
        self._saved_at, self._published = time.monotonic(), 0

    def run(self, stop_after: int | None = None, before_epoch: Callable[[Cursor], None] | None = None) -> Cursor:
        """Train from the newest checkpoint to the end, and leave the kept epoch's weights in the method."""
        self.epochs = stop_after or self.config.epochs  # the schedule still spans the config's epochs
        self._resume()
        with self.stop_request.watched(), closing(self.stepper), closing(self.writer):
            try:
                while not self._is_over():
                    if before_epoch and not self.cursor.step % self.steps_per_epoch:
                        before_epoch(self.cursor)
                    self.run_epoch()
            except (Diverged, Stopped):  # the stage ends here for good, and its curves show why
                self._publish(len(self.cursor.history))
                raise
            self.writer.wait()
        if self.best:
            self.method.load_state_dict(self.best)
        elif self.stepper.ema:
            self.stepper.ema.apply()
            self.ranks.share_buffers(self.method)
        return self.cursor

    def run_epoch(self) -> None:
        """Train what is left of the cursor's epoch, and validate."""
        epoch, start = divmod(self.cursor.step, self.steps_per_epoch)
        loss = self._train_epoch(epoch, start)
        with self.stepper.ema.applied() if self.stepper.ema else nullcontext():
            self._close_epoch(epoch + 1, loss)
        self._save_or_stop(self.writer.seconds_to_save / MOST_TIME_ON_CHECKPOINTS)

    def _resume(self) -> None:
        checkpoint = self.ranks.from_leader(self.checkpoints.newest(self.emit) if self.ranks.leads else None)
        if checkpoint is None:
            return
        self.cursor, self.best = checkpoint.cursor, checkpoint.best
        self.method.load_state_dict(checkpoint.model)
        self.stepper.load_optimizer_state(checkpoint.optimizer)
        self._publish(len(self.cursor.history))
        self.emit(Notice(f"Resuming after step {self.cursor.step:,}."))

    def _is_over(self) -> bool:
        epochs_done = self.cursor.step // self.steps_per_epoch
        patience = self.config.patience if self.metric else None
        is_stale = patience is not None and epochs_done - self.cursor.improved_epoch >= patience
        return is_stale or epochs_done >= self.epochs

    def _train_epoch(self, epoch: int, start: int) -> float:
        """Return the mean loss of the epoch's images."""
        cursor, config = self.cursor, self.config
        self.method.train()
        self.meter.restart()
        windows = self._logged_since(cursor.step - start)
        for batch in self.meter.timed(self.data.train.batches(epoch, start)):
            lr = learning_rate(config, cursor.step, self.steps_per_epoch)
            self.meter.add(self.stepper.step(self._for_losses(batch), cursor.step, lr), batch.global_size)
            cursor.step += 1
            detail = f"epoch {epoch + 1}/{self.epochs}, {self.meter.images_per_second:,.0f} images/s"
            self.emit(Progress(config.method.name, cursor.step, self.epochs * self.steps_per_epoch, detail, True))

            ends_epoch = cursor.step % self.steps_per_epoch == 0
            logs = ends_epoch or cursor.step % config.log_every == 0
            if logs or self.ranks.device.type == "cpu":  # a GPU would have to finish its queue first
                self._stop_if_diverged()
            if logs:
                images, values = self.meter.images, self.meter.read()
                windows.append((values["train/loss"], images))
                self._record({**values, "train/lr": lr, "train/epoch": cursor.step / self.steps_per_epoch})
            if not ends_epoch:  # the last step is saved together with its validation
                self._save_or_stop(config.checkpoint_seconds)
        return fmean(*zip(*windows, strict=True))

    def _logged_since(self, step: int) -> list[tuple[float, int]]:
        """After a resume, each loss that was logged earlier in the epoch, and of how many images it is."""
        points = [point for point in self.cursor.history if point.step > step and "train/loss" in point.values]
        starts = [step, *(point.step for point in points)]
        return [
            (point.values["train/loss"], (point.step - start) * self.config.batch_size)
            for point, start in zip(points, starts, strict=False)
        ]

    def _for_losses(self, batch: Batch) -> Batch:
        if (weights := self.data.class_weights) is not None:
            batch = replace(batch, row_weight=batch.row_weight * weights[batch.label])
        return replace(batch, label_smoothing=self.config.label_smoothing) if self.config.label_smoothing else batch

    def _close_epoch(self, epoch: int, loss: float) -> None:
        summary = f"epoch {epoch:>{len(str(self.epochs))}}/{self.epochs}  loss {loss:.4f}"
        self.ranks.share_buffers(self.method)
        if not are_finite(self.method.state_dict()):
            raise self._diverged()
        if self.data.val:
            predictor, own = self.method.predictor, self.config.metrics
            metrics = evaluate(predictor, self.data.schema, self.data.val, self.ranks, plugin_metrics=own).metrics
            del metrics["count"]
            self._record({f"val_curve/{name}": value for name, value in metrics.items()})
            summary += "  val " + "  ".join(
                f"{name} {value:.4f}" for name, value in metrics.items() if name not in UNSHOWN or name == self.metric
            )
            if self.metric:
                self._keep_if_best(epoch, self.metric, metrics)
        if not self.metric:
            self.cursor.kept_epoch = epoch
        self.emit(Notice(summary))

    def _keep_if_best(self, epoch: int, metric: str, metrics: Metrics) -> None:
        if metric not in metrics:
            raise UserError(f"select={metric}, but the validation split has no known value of those concepts.")
        score = -cost(metric, metrics[metric])
        if self.cursor.best_score is None or score > self.cursor.best_score:
            self.cursor.best_score, self.cursor.improved_epoch = score, epoch
        if score == self.cursor.best_score:  # of equals, the one that trained longest
            self.cursor.kept_epoch, self.best = epoch, snapshot(self.method.state_dict())

    def _record(self, values: dict[str, float]) -> None:
        self.cursor.history.append(Point(self.cursor.step, time.time(), values))

    def _publish(self, points: int) -> None:
        """A point waits for a checkpoint that holds it. A resume discards later ones, and MLflow cannot delete any."""
        for point in self.cursor.history[self._published : points]:
            self.emit(point)
        self._published = max(self._published, points)

    def _save_or_stop(self, seconds_between_saves: float) -> None:
        """All ranks hold the same state, so the leader decides and writes alone."""
        if not self.ranks.leads:
            return
        is_asked, age = self.stop_request.is_asked, time.monotonic() - self._saved_at
        if is_asked or not self.config.checkpoint_seconds:
            self._start_saving()
            self.writer.wait()
        elif not self.writer.is_busy() and age >= min(seconds_between_saves, self.config.checkpoint_seconds):
            self._start_saving()
        self._publish(self.writer.saved_points)
        if is_asked:
            self.emit(Notice(f"Saved a checkpoint after step {self.cursor.step:,}."))
            raise Interrupted("Asked to end.")

    def _start_saving(self) -> None:
        checkpoint = Checkpoint(self.cursor, self.method.state_dict(), self.stepper.optimizer_state(), self.best)
        buffers = {name for name, _ in self.method.named_buffers(remove_duplicate=False)}
        self.writer.start(checkpoint, self.stepper.non_finite, buffers)
        self._saved_at = time.monotonic()

    def _stop_if_diverged(self) -> None:
        if self.stepper.non_finite:
            raise self._diverged()

    def _diverged(self) -> Diverged:
        return Diverged(
            f"Training diverged by step {self.cursor.step:,}: the loss or its gradient is not finite. "
            f"Nothing non-finite was saved. {LOWER_RATE}"
        )
