"""Fits, scores and saves a revised model."""

from dataclasses import dataclass, replace

import torch

from cbm_core.answers.answer_file import save_answer_model, takes_evidence
from cbm_core.answers.assumed_people import assume_answer_model, val_rows_to_simulate
from cbm_core.answers.fitting import RecordedRows
from cbm_core.confidence.familiarity import Familiarity
from cbm_core.config import MethodConfig, PrivilegedConfig, RunConfig, SubsetConfig
from cbm_core.evaluation.metrics import Metrics
from cbm_core.events import ignore_event
from cbm_core.models.encoder import Encoder
from cbm_core.models.solving import MOST_ROWS_TO_SOLVE
from cbm_core.plugins.registry import find_plugin
from cbm_core.ranks import Worker
from cbm_core.saved.model import SavedModel
from cbm_core.schema import Schema
from cbm_core.storage.files import Location, write_json
from cbm_distributed.worker.confidence import measure_confidence
from cbm_distributed.worker.evaluation import opened_model
from cbm_distributed.worker.solved_heads import solve_heads
from cbm_distributed.worker.split_scores import score_run
from cbm_distributed.worker.stage_data import StageData, encode_samples, encode_with_folds
from cbm_distributed.worker.stage_runner import StageRunner, TrainedStage
from cbm_distributed.worker.torch_settings import solver_threads
from cbm_distributed.worker.val_size import why_val_is_too_small
from cbm_jobs.revisions.changes import Changes
from cbm_jobs.revisions.refitting import Revision
from cbm_jobs.revisions.requests import balancing_weights
from cbm_shards.format.dataset import Dataset


@dataclass(frozen=True)
class RevisionJob:
    """What one worker needs to revise the run `source`, and to write the run `out`."""

    source: Location
    out: Location
    store: Location
    data: Location
    config: RunConfig  # of the new run
    schema: Schema  # of the new model
    coding: Schema  # as which the data is read
    changes: Changes

    def run(self, worker: Worker) -> dict[str, Metrics]:
        """Revise the model, write the new run's files, and return its metrics."""
        dataset = Dataset(self.data, self.coding)
        metrics_at_hand = tuple(name for name in self.config.metrics if find_plugin("metric", name))
        plain = {"method": MethodConfig(name="baseline"), "privileged": PrivilegedConfig(), "metrics": metrics_at_hand}
        config = self.config.model_copy(update=plain)  # so that only labelled images are used
        with opened_model(self.source, worker) as model:
            model.predictor.encoder.freeze()
            data = StageData(model.predictor.encoder, config, dataset, self.store, worker)
            trained = self._solve(model, data)
            confidence = measure_confidence(trained, self.config.calibrate)
            metrics = score_run(trained, self.out, worker)
            has_new_classes = len(self.changes.added_concepts) > 0
            if confidence.familiarity:
                self._make_added_classes_familiar(confidence.familiarity, data.encoder)
            revised = replace(
                model,
                schema=self.schema,
                config=self.config,
                folder=None,
                familiarity=confidence.familiarity,
                track_record=None if has_new_classes else confidence.track_record,  # val has none of those classes
            )
            if takes_evidence(revised):
                self._write_answer_model(revised, data)
        revised.save(self.out)
        write_json(self.out / "metrics.json", metrics)
        return metrics

    def _solve(self, model: SavedModel, data: StageData) -> TrainedStage:
        """Fit the heads of `model` again, in place, on the training rows or a sample of them."""
        config, worker = data.config, data.worker
        sample = data
        if (rows := len(data.training_samples(as_features=False).annotations.label)) > MOST_ROWS_TO_SOLVE:
            subset = SubsetConfig(fraction=config.subset.fraction * MOST_ROWS_TO_SOLVE / rows)
            config = config.model_copy(update={"subset": subset})
            sample = StageData(data.encoder, config, data.dataset, self.store, worker)
        weight = None
        if column := self.changes.balance:
            weight = balancing_weights(data.dataset, column, config, ignore_event).to(worker.ranks.device)
        method = Revision(model.predictor, self.schema, self.changes, weight, self.config.method.name == "independent")
        if column:
            samples = sample.training_samples(as_features=True)
            train = encode_with_folds(data.encoder, samples, config, worker).to(worker.ranks.device)
            with solver_threads(worker, train.features.numel()), torch.no_grad():
                method.balance_concepts(train)
        has_wrong_labels = solve_heads(method, sample, StageRunner(data.dataset, self.store, worker).train_without_fold)
        if len(self.changes.added_concepts):
            split = (
                "train"
                if why_val_is_too_small(data.dataset, config, "label") or not data.validation_loader()
                else "val"
            )
            known = encode_samples(data.encoder, data.samples(split, True), config, worker, MOST_ROWS_TO_SOLVE)
            method.favour_added_classes(known.to(worker.ranks.device))
        return TrainedStage(method, data, "", model.epoch, None, has_wrong_labels)

    def _make_added_classes_familiar(self, familiarity: Familiarity, encoder: Encoder) -> None:
        """Add the mean features of each added class to `familiarity`.

        A class with only one image is left out, because the model would then store that image's own features.
        """
        if encoder.dense is not None:  # the backbone's output cannot be worked out from what is stored
            return
        width = encoder.object_width
        features = (
            self.changes.added_features[:, :width] * encoder.feature_std[:width].cpu()
            + encoder.feature_mean[:width].cpu()
        )
        for label in (self.changes.added_label.bincount() > 1).nonzero()[:, 0]:
            familiarity.add_class(features[self.changes.added_label == label])

    def _write_answer_model(self, model: SavedModel, data: StageData) -> None:
        """Store an answer model of ordinary people, which knows the added classes by their rows."""
        train = data.samples("train", as_features=False).annotations
        label, concepts = torch.from_numpy(train.label), torch.from_numpy(train.concepts)
        if added := len(self.changes.added_concepts):
            sizes = label.bincount()
            positions = torch.arange(added).repeat_interleave(int(sizes[sizes > 0].median()))
            label = torch.cat([label, len(self.schema.label.classes) - added + positions])
            concepts = torch.cat([concepts, self.changes.added_concepts[positions]])
        val = None
        if data.validation_loader():
            samples = data.samples("val", as_features=True)
            val = encode_samples(data.encoder, samples, data.config, data.worker, val_rows_to_simulate(self.schema))
        answers = assume_answer_model(model.predictor.cpu(), self.schema, RecordedRows(label, concepts), val)
        save_answer_model(answers, model, self.out)
