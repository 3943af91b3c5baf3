"""Out-of-fold predictions for the training images: each comes from a model that never trained on that image.

A "judge" is the way to get them. It is linear heads on the run's "frozen" backbone, linear heads on the "pretrained"
backbone, or whole networks trained on "folds".
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.batch import Batch
from cbm_core.config import EMBEDDINGS, MethodConfig, RunConfig
from cbm_core.evaluation.collecting import Columns, collect_rows
from cbm_core.events import Notice
from cbm_core.label_noise.flipped_findings import losses_with_mistakes
from cbm_core.label_noise.out_of_fold import FOLDS, HeadProblem, cross_validate_linear_heads
from cbm_core.methods import method_type
from cbm_core.methods._shared.privileged_methods import baseline_stage
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.image_targets import ConsensusConfig, ConsensusMethod
from cbm_core.models.label_kinds import grade_smoother, losses_by_row, prior_logits
from cbm_core.models.method import Predictor
from cbm_core.models.row_blocks import LazyRows, RowTable, is_large
from cbm_core.models.solving import MOST_ROWS_TO_FIT
from cbm_core.ranks import Worker
from cbm_core.saved.model import move_to_device
from cbm_core.schema import Schema
from cbm_core.storage.files import to_location
from cbm_core.storage.row_file import RowFile
from cbm_core.storage.saved_steps import SavedSteps
from cbm_distributed.worker.initial_weights import initial_method
from cbm_distributed.worker.sampling import sample_for_concepts, sample_for_label
from cbm_distributed.worker.stage_data import StageData, open_loader
from cbm_shards.format.folds import Fold, fold_numbers
from cbm_shards.format.samples import Samples
from cbm_shards.hashed_rng import Indices

# Trains a config without the images of one fold.
FoldTrainer = Callable[[RunConfig, Fold], tuple[Predictor, StageData]]
Judge = Literal["frozen", "pretrained", "folds"]
FOLDS_FROM_SCRATCH = 3
OUTPUTS_AT_ONCE = 2**25  # of a network, which are gathered from the ranks together


class SplitPrediction(NamedTuple):
    """The fields of a `Prediction` for every image of a split, on the CPU. Large tables are not in memory."""

    label: RowTable | None = None
    concept_logits: RowTable | None = None


def judge_for(config: RunConfig, folds: int | None = None) -> Judge:
    """Return the cheapest valid judge for a run with this `config`. A number of `folds` asks for whole networks.

    Heads on features are valid only if no label has shaped the features. A run that `init_from` names may have trained
    on these very labels.
    """
    starts_from_a_file = _starts_from_a_file(config)
    is_untrained = starts_from_a_file or not config.init_from or config.backbone.name == EMBEDDINGS
    if folds is None and config.backbone.frozen and is_untrained:
        return "frozen"
    return "pretrained" if folds is None and (config.backbone.pretrained or starts_from_a_file) else "folds"


def fold_config(config: RunConfig) -> RunConfig:
    """Return the config with which the folds' networks train, for a run with this `config`.

    They never start from another run, which may have learnt these very labels.
    """
    if issubclass(method_type(config.method.name), ConsensusMethod):  # which would need folds of its own
        config = baseline_stage(config)
    if not config.init_from or _starts_from_a_file(config):
        return config
    backbone = config.backbone
    if not backbone.pretrained and backbone.name != EMBEDDINGS:  # it is now random, so all of it has to learn
        backbone = backbone.model_copy(update={"frozen": False, "train_from": None})
    return config.model_copy(update={"init_from": None, "backbone": backbone})


def folds_to_train(config: RunConfig) -> int:
    """Return how many networks a stage with this `config` trains for its consensus. Most stages train none."""
    if not isinstance(config.method, ConsensusConfig) or judge_for(config, config.method.folds) != "folds":
        return 0
    return config.method.folds or FOLDS_FROM_SCRATCH


def predict_out_of_fold(
    data: StageData, train_fold: FoldTrainer, folds: int | None, concepts: bool, steps: SavedSteps | None = None
) -> SplitPrediction:
    """Predict each training image with a model that never trained on it. Every rank must call this.

    Args:
        data: The stage's data.
        train_fold: Trains one fold's network, if whole networks are needed.
        folds: The number of networks to train. If None, `judge_for` decides whether any are needed.
        concepts: Whether linear heads are also fitted for the concepts.
        steps: Keeps the fits of the linear heads. By default they are not kept.

    Returns:
        One row for each training image, in order.
    """
    judge = judge_for(data.config, folds)
    worker = data.worker
    if judge == "folds":
        return _predict_with_networks(data, train_fold, folds or FOLDS_FROM_SCRATCH)
    data = data if judge == "frozen" else _as_pretrained(data)
    samples = data.training_samples(as_features=True)
    assert samples.features is not None
    samples = replace(samples, features=samples.features[:, : data.encoder.object_width])
    if data.dataset.schema.embedding:  # a table's columns have units of their own
        samples = replace(samples, features=samples.features / data.encoder.feature_std.numpy(force=True))
    is_sampled = len(samples.annotations.label) > MOST_ROWS_TO_FIT
    of_sample = f", for a stratified sample of {MOST_ROWS_TO_FIT:,} rows" if is_sampled else ""
    inputs = "embeddings" if data.dataset.schema.embedding else f"{judge} backbone's features"
    worker.emit(Notice(f"Fitting {FOLDS} linear heads on the {inputs}{of_sample}."))
    schema = data.dataset.schema if concepts else Schema(label=data.dataset.schema.label)
    return _predict_with_heads(samples, schema, data.config.seed, worker, steps or SavedSteps(emit=worker.emit))


def predict_samples(
    predictor: Predictor, samples: Samples, schema: Schema, config: RunConfig, worker: Worker, task: str
) -> SplitPrediction:
    """Run a predictor over images. Every rank must call this.

    Args:
        predictor: The network, on the worker's device.
        samples: The images, or their stored features.
        schema: The predictor's classes and concepts.
        config: Gives the batch size, and the size and crop of the images.
        worker: This rank.
        task: The name of the progress bar.

    Returns:
        The label's outputs and the concepts' logits, with one row for each image.
    """
    outputs = _NetworkOutputs(schema, config, worker)
    outputs.predict(predictor, samples, np.arange(len(samples)), task)
    return outputs.prediction()


class _NetworkOutputs:
    """Gathers the outputs of networks for the images of a split. A large table goes to a temporary file."""

    def __init__(self, schema: Schema, config: RunConfig, worker: Worker) -> None:
        width = schema.label.width + sum(concept.width for concept in schema.concepts)
        self._images_at_once = max(1, OUTPUTS_AT_ONCE // width)
        self._config = config
        self._worker = worker
        self._tables: dict[str, Tensor | RowFile] = {}

    def predict(self, predictor: Predictor, samples: Samples, images: Indices, task: str) -> None:
        """Fill in the rows `images` of `samples` with `predictor`, under the progress bar `task`."""

        def per_row(batch: Batch) -> Columns:
            outputs = predictor(batch.image)._asdict()
            return {name: batch.per_row(output) for name, output in outputs.items() if output is not None}

        predictor.eval()
        worker = self._worker
        parts = torch.from_numpy(images).split(self._images_at_once)
        for number, part in enumerate(parts, start=1):
            loader = open_loader(samples.take(part.numpy()).with_one_row_each(), self._config, worker)
            bar = task if len(parts) == 1 else f"{task}, part {number} of {len(parts)}"
            for name, rows in collect_rows(per_row, loader, worker.ranks, worker.emit, bar).items():
                if name not in self._tables:
                    shape = (len(samples), *rows.shape[1:])
                    is_too_large = rows.ndim > 1 and is_large(*shape)
                    self._tables[name] = RowFile(shape) if is_too_large else rows.new_empty(shape)
                self._tables[name][part] = rows

    def prediction(self) -> SplitPrediction:
        """Return the tables, once every row is filled in."""
        return SplitPrediction(
            **{
                name: LazyRows(table.shape, table.__getitem__) if isinstance(table, RowFile) else table
                for name, table in self._tables.items()
            }
        )


def _starts_from_a_file(config: RunConfig) -> bool:
    """Return whether `init_from` names a file of weights, and not a run."""
    return bool(config.init_from and to_location(config.init_from).is_file())


def _as_pretrained(data: StageData) -> StageData:
    """Return the same data behind a frozen backbone that has its pretrained weights."""
    config = data.config
    is_a_file = _starts_from_a_file(data.config)
    unchanged = {"frozen": True, "train_from": None, "auxiliary_weight": 0.0, "pixel_statistics": "weights"}
    unchanged["parts"] = False
    backbone = config.backbone.model_copy(update=unchanged | ({} if is_a_file else {"norm": "batch"}))
    changes = {"backbone": backbone, "method": MethodConfig(name="baseline")}
    config = config.model_copy(update=changes | ({} if is_a_file else {"init_from": None}))
    method = initial_method(config, data.dataset.schema, data.store).method
    move_to_device(method, config, data.worker.ranks)
    return StageData(method.predictor.encoder, config, data.dataset, data.store, data.worker)


def _predict_with_heads(
    samples: Samples, schema: Schema, seed: int, worker: Worker, steps: SavedSteps
) -> SplitPrediction:
    """Return out-of-fold predictions from linear heads on the stored features of `samples`."""
    device = worker.ranks.device
    fold = torch.from_numpy(fold_numbers(samples, FOLDS, seed))

    def fit_heads(problem: HeadProblem) -> RowTable:
        assert samples.features is not None
        return cross_validate_linear_heads(samples.features, fold, problem, worker.ranks, steps)

    images = sample_for_label(samples.annotations, MOST_ROWS_TO_FIT)
    rows = samples.annotations.take(images)
    image_of_row = torch.from_numpy(images[rows.images])
    label = torch.from_numpy(rows.label).to(device)
    if schema.label.is_real:
        scores = (label - schema.label.mean) / schema.label.std
        bias = torch.zeros(1, device=device)
        outputs = fit_heads(HeadProblem("label", image_of_row, bias, lambda out, n: F.mse_loss(out[:, 0], scores[n])))
        outputs = outputs[torch.arange(len(samples))][:, 0] * schema.label.std + schema.label.mean
    elif schema.label.findings:
        bias = prior_logits(schema.label, label)
        outputs = fit_heads(
            HeadProblem("findings", image_of_row, bias, lambda out, n: losses_with_mistakes(out, label[n]), label)
        )
    elif schema.label.is_ordinal:
        label = label.long()
        smoother = grade_smoother(schema.label.width).to(device)
        bias = torch.linalg.solve(smoother, prior_logits(schema.label, label))

        def grade_loss(output: Tensor, indices: Tensor) -> Tensor:
            return losses_by_row(schema.label, output @ smoother, label[indices]).mean()

        outputs = fit_heads(HeadProblem("label", image_of_row, bias, grade_loss))
        outputs = outputs[torch.arange(len(samples))] @ smoother.cpu()
    else:
        label = label.long()
        bias = prior_logits(schema.label, label)
        outputs = fit_heads(HeadProblem("label", image_of_row, bias, lambda out, n: F.cross_entropy(out, label[n])))
    if not schema.concepts or not len(images := sample_for_concepts(samples.annotations, MOST_ROWS_TO_FIT)):
        return SplitPrediction(outputs)

    rows = samples.annotations.take(images)
    layout = ConceptLayout(schema.concepts).to(device)
    values = torch.from_numpy(rows.concepts).to(device)

    def concept_losses(output: Tensor, indices: Tensor) -> Tensor:
        return layout.mean_losses(output, values[indices])

    image_of_row = torch.from_numpy(images[rows.images])
    problem = HeadProblem("concepts", image_of_row, layout.prior_logits(values), concept_losses, values)
    return SplitPrediction(outputs, fit_heads(problem))


def _predict_with_networks(data: StageData, train_fold: FoldTrainer, count: int) -> SplitPrediction:
    """Train `count` networks, each without one fold, and return their predictions for the folds that they left out."""
    config = fold_config(data.config)
    outputs = _NetworkOutputs(data.dataset.schema, config, data.worker)
    for number in range(count):
        data.worker.emit(Notice(f"Fold {number + 1} of {count}:"))
        fold = Fold(number, count)
        predictor, fold_data = train_fold(config, fold)
        samples = fold_data.samples_of_all_folds(as_features=fold_data.encoder.is_frozen)
        outputs.predict(predictor, samples, np.flatnonzero(fold.holds(samples, config.seed)), f"fold {number + 1}")
    return outputs.prediction()
