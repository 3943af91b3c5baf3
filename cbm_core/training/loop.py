"""The training loop: epochs, validation and checkpoints. It knows no method's name, and nothing of Ray or MLflow."""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from torch import Tensor

from cbm_core.batch import Batch, BatchSource
from cbm_core.config import RunConfig
from cbm_core.errors import LOWER_LR_HINT, Diverged, Interrupted, Stopped, UserError
from cbm_core.evaluation.metrics import Metrics, evaluate_predictor, metric_as_cost, selection_metric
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

# The largest share of the time to spend on the checkpoints at the ends of epochs. On stored features, an epoch can
# take less time than writing a checkpoint.
MOST_TIME_ON_CHECKPOINTS = 0.05
# These metrics are left out of an epoch's summary, so that it fits on one line.
UNSHOWN_METRICS = ("concept_f1", "concept_macro_f1", "concept_auc", "top5_accuracy", "calibration_error")


@dataclass(frozen=True)
class TrainingData:
    """The data that a stage trains and validates on."""

    schema: Schema
    train: BatchSource
    val: BatchSource | None
    has_fixed_rows: bool = False  # whether all training images have the same number of annotation rows
    class_weights: Tensor | None = None  # (classes,)


class Loop:
    """Trains one stage on one rank. Every rank runs the same loop, in step with the others.

    A checkpoint is written every `checkpoint_seconds`, after each epoch unless that would take over 5% of the time, and
    when a stop is requested.

    Args:
        method: The method to train. It must be on the rank's device.
        config: The stage's config.
        data: The loaders of the train and val splits.
        checkpoints: Where to save checkpoints, and to resume from.
        ranks: This worker's place among all workers.
        emit: Gets the progress, the points of the learning curves, and messages.
        stop_request: If it is set, the loop saves a checkpoint and raises Interrupted.
    """

    def __init__(
        self,
        method: Method[Any],
        config: RunConfig,
        data: TrainingData,
        checkpoints: Checkpoints,
        ranks: Ranks,
        emit: Emit,
        stop_request: StopRequest | None = None,
    ) -> None:
        self.method = method
        self.config = config
        self.data = data
        self.checkpoints = checkpoints
        self.ranks = ranks
        self.emit = emit
        self.stop_request = stop_request or StopRequest()
        # The val metric that chooses the epoch, or None to keep the last one.
        self.metric = selection_metric(config, data.schema, method.predictor) if data.val else None
        self.stepper = Stepper(method, config, ranks, data.has_fixed_rows)
        self.writer = writer = CheckpointWriter(checkpoints)
        self.stepper.optimizer.register_step_pre_hook(lambda *_: writer.wait_for_snapshot())
        self.meter = Meter(ranks)
        self.cursor = Cursor()
        self.best: Tensors = {}  # the weights of the best epoch so far
        self.epochs = config.epochs
        self.steps_per_epoch = len(data.train)
        self._saved_at = time.monotonic()
        self._published_points = 0

    def run(self, stop_after: int | None = None, before_epoch: Callable[[Cursor], None] | None = None) -> Cursor:
        """Train from the newest checkpoint to the end, and leave the kept epoch's weights in the method.

        Args:
            stop_after: Stop after this many epochs. The learning-rate schedule still spans the config's `epochs`.
            before_epoch: Called with the cursor before each epoch starts. It may raise Stopped to end the stage.

        Returns:
            The final cursor, with the kept epoch and the learning curves.

        Raises:
            Diverged: A loss, gradient or weight is not finite.
            Interrupted: A stop was requested, and a checkpoint has been saved.
        """
        self.epochs = stop_after or self.config.epochs
        self._resume()
        with self.stop_request.watched(), closing(self.stepper), closing(self.writer):
            try:
                while not self._is_finished():
                    if before_epoch and not self.cursor.step % self.steps_per_epoch:
                        before_epoch(self.cursor)
                    self.run_epoch()
            except (Diverged, Stopped):  # there will be no resume, so publish the curves that show why
                self._publish_points(len(self.cursor.history))
                raise
            self.writer.wait()
        if self.best:
            self.method.load_state_dict(self.best)
        elif self.stepper.ema:
            self.stepper.ema.apply()
            self.ranks.share_buffers(self.method)
        return self.cursor

    def run_epoch(self) -> None:
        """Train the rest of the current epoch, validate, and save a checkpoint if one is due."""
        epoch, start = divmod(self.cursor.step, self.steps_per_epoch)
        loss = self._train_epoch(epoch, start)
        with self.stepper.ema.applied() if self.stepper.ema else nullcontext():
            self._finish_epoch(epoch + 1, loss)
        self._save_or_stop(self.writer.seconds_to_save / MOST_TIME_ON_CHECKPOINTS)

    def _resume(self) -> None:
        """Load the newest checkpoint on every rank, if there is one."""
        checkpoint = self.ranks.from_leader(self.checkpoints.newest(self.emit) if self.ranks.is_leader else None)
        if checkpoint is None:
            return
        self.cursor = checkpoint.cursor
        self.best = checkpoint.best
        self.method.load_state_dict(checkpoint.model)
        self.stepper.load_optimizer_state(checkpoint.optimizer)
        self._publish_points(len(self.cursor.history))
        self.emit(Notice(f"Resuming after step {self.cursor.step:,}."))

    def _is_finished(self) -> bool:
        """Return whether all epochs are done, or `patience` epochs have passed with no gain."""
        epochs_done = self.cursor.step // self.steps_per_epoch
        patience = self.config.patience if self.metric else None
        is_out_of_patience = patience is not None and epochs_done - self.cursor.improved_epoch >= patience
        return is_out_of_patience or epochs_done >= self.epochs

    def _train_epoch(self, epoch: int, start: int) -> float:
        """Train `epoch` from its batch `start` on. Both count from 0. Return the mean loss over the whole epoch."""
        cursor = self.cursor
        config = self.config
        self.method.train()
        self.meter.restart()
        logged_losses = self._losses_logged_since(cursor.step - start)
        for batch in self.meter.timed(self.data.train.batches(epoch, start)):
            lr = learning_rate(config, cursor.step, self.steps_per_epoch)
            self.meter.add(self.stepper.step(self._with_loss_settings(batch), cursor.step, lr), batch.global_size)
            cursor.step += 1
            detail = f"epoch {epoch + 1}/{self.epochs}, {self.meter.images_per_second:,.0f} images/s"
            total_steps = self.epochs * self.steps_per_epoch
            self.emit(Progress(config.method.name, cursor.step, total_steps, detail, can_pause=True))

            ends_epoch = cursor.step % self.steps_per_epoch == 0
            should_log = ends_epoch or cursor.step % config.log_every == 0
            if should_log or self.ranks.device.type == "cpu":  # on a GPU, the check waits for all queued work
                self._stop_if_diverged()
            if should_log:
                images = self.meter.images
                values = self.meter.read()
                logged_losses.append((values["train/loss"], images))
                self._record_point({**values, "train/lr": lr, "train/epoch": cursor.step / self.steps_per_epoch})
            if not ends_epoch:  # the last step is saved together with its validation
                self._save_or_stop(config.checkpoint_seconds)
        losses, image_counts = zip(*logged_losses, strict=True)
        return fmean(losses, weights=image_counts)

    def _losses_logged_since(self, step: int) -> list[tuple[float, int]]:
        """Return each loss that was logged after `step`, with the number of images that it is the mean of.

        After a resume, this is how the earlier part of the epoch enters the epoch's mean loss.
        """
        points = [point for point in self.cursor.history if point.step > step and "train/loss" in point.values]
        starts = [step, *(point.step for point in points)]
        return [
            (point.values["train/loss"], (point.step - start) * self.config.batch_size)
            for point, start in zip(points, starts, strict=False)
        ]

    def _with_loss_settings(self, batch: Batch) -> Batch:
        """Return `batch` with the run's class weights and label smoothing."""
        if (weights := self.data.class_weights) is not None:
            batch = replace(batch, row_weight=batch.row_weight * weights[batch.label])
        return replace(batch, label_smoothing=self.config.label_smoothing) if self.config.label_smoothing else batch

    def _finish_epoch(self, epoch: int, loss: float) -> None:
        """Validate, keep the weights if they are the best so far, and report the epoch, which counts from 1."""
        summary = f"epoch {epoch:>{len(str(self.epochs))}}/{self.epochs}  loss {loss:.4f}"
        self.ranks.share_buffers(self.method)
        if not are_finite(self.method.state_dict()):
            raise self._divergence_error()
        if self.data.val:
            metrics = evaluate_predictor(
                self.method.predictor, self.data.schema, self.data.val, self.ranks, plugin_metrics=self.config.metrics
            ).metrics
            del metrics["count"]
            self._record_point({f"val_curve/{name}": value for name, value in metrics.items()})
            shown = [name for name in metrics if name not in UNSHOWN_METRICS or name == self.metric]
            summary += "  val " + "  ".join(f"{name} {metrics[name]:.4f}" for name in shown)
            if self.metric:
                self._keep_if_best(epoch, self.metric, metrics)
        if not self.metric:
            self.cursor.kept_epoch = epoch
        self.emit(Notice(summary))

    def _keep_if_best(self, epoch: int, metric: str, metrics: Metrics) -> None:
        """Copy the weights of `epoch` if its value of `metric` is the best so far."""
        if metric not in metrics:
            lack = "no known value of those concepts" if metric.startswith("concept") else "too few different labels"
            raise UserError(f"select={metric}, but the validation split has {lack}.")
        score = -metric_as_cost(metric, metrics[metric])
        if self.cursor.best_score is None or score > self.cursor.best_score:
            self.cursor.best_score = score
            self.cursor.improved_epoch = epoch
        if score == self.cursor.best_score:  # in a tie, the later epoch is kept
            self.cursor.kept_epoch = epoch
            self.best = snapshot(self.method.state_dict())

    def _record_point(self, values: dict[str, float]) -> None:
        self.cursor.history.append(Point(self.cursor.step, time.time(), values))

    def _publish_points(self, points: int) -> None:
        """Emit those of the learning curves' first `points` points that have not been emitted yet.

        A point is emitted only once a checkpoint holds it. A resume discards later points, and MLflow cannot delete
        any.
        """
        for point in self.cursor.history[self._published_points : points]:
            self.emit(point)
        self._published_points = max(self._published_points, points)

    def _save_or_stop(self, seconds_between_saves: float) -> None:
        """Start a checkpoint if one is due. If a stop is requested, save one now and raise Interrupted.

        All ranks hold the same state, so the leader decides and writes alone.
        """
        if not self.ranks.is_leader:
            return
        must_stop = self.stop_request.is_asked
        age = time.monotonic() - self._saved_at
        if must_stop or not self.config.checkpoint_seconds:
            self._start_saving()
            self.writer.wait()
        elif not self.writer.is_busy() and age >= min(seconds_between_saves, self.config.checkpoint_seconds):
            self._start_saving()
        self._publish_points(self.writer.saved_points)
        if must_stop:
            self.emit(Notice(f"Saved a checkpoint after step {self.cursor.step:,}."))
            raise Interrupted("Asked to end.")

    def _start_saving(self) -> None:
        """Hand the current training state to the background writer."""
        checkpoint = Checkpoint(self.cursor, self.method.state_dict(), self.stepper.optimizer_state(), self.best)
        buffers = {name for name, _ in self.method.named_buffers(remove_duplicate=False)}
        self.writer.start(checkpoint, self.stepper.non_finite, buffers)
        self._saved_at = time.monotonic()

    def _stop_if_diverged(self) -> None:
        if self.stepper.non_finite:
            raise self._divergence_error()

    def _divergence_error(self) -> Diverged:
        return Diverged(
            f"Training diverged by step {self.cursor.step:,}: the loss or its gradient is not finite. "
            f"Nothing non-finite was saved. {LOWER_LR_HINT}"
        )
