"""Solves a method's linear heads on stored features, in place of training them step by step."""

import math

import torch

from cbm_core.config import FEWEST_VAL_IMAGES
from cbm_core.errors import short_list
from cbm_core.evaluation.label_metrics import mean_finding_scores, score_findings
from cbm_core.events import Emit, Notice
from cbm_core.label_noise.out_of_fold import FOLDS
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.heads import LabelHead
from cbm_core.models.linear_heads import fit_label_head
from cbm_core.models.method import EncodedRows, HeadFitting, LinearHeadsMethod
from cbm_core.models.row_blocks import likeliest
from cbm_core.models.solving import MOST_ROWS_TO_FIT
from cbm_core.schema import Schema
from cbm_core.storage.tensor_files import snapshot
from cbm_distributed.worker.judges import FoldTrainer, predict_out_of_fold
from cbm_distributed.worker.noisy_heads import solve_after_audit
from cbm_distributed.worker.stage_data import StageData, encode_samples, encode_with_folds
from cbm_distributed.worker.torch_settings import solver_threads
from cbm_shards.format.annotators import annotators_of, likely_annotator_columns

FEWEST_IMAGES_TO_AUDIT = 100
MOST_NUMBERS_OF_PARTS = 2**28  # of all rows' features. That is 53,000 rows with 12 parts and DINOv2-small
NOTABLE_COST = 0.02  # of accuracy or AUC


def can_solve_heads(method: LinearHeadsMethod, data: StageData) -> bool:
    """Return whether the config asks to solve the heads of `method`, and they are linear on features that are fixed.

    Larger data than the solver takes gives the optimizer enough steps to converge.
    """
    config = data.config
    rows = len(data.with_unlabelled(as_features=False).annotations.label)
    return (
        config.head_fit == "solved"
        and method.has_linear_heads()
        and not any(parameter.requires_grad for parameter in data.encoder.parameters())
        and config.augment == "none"
        and not (config.train_sizes or config.label_smoothing or config.class_weights or config.retrain)
        and rows <= MOST_ROWS_TO_FIT
        and not (data.encoder.gives_parts and rows * data.encoder.width > MOST_NUMBERS_OF_PARTS)
    )


def solve_heads(method: LinearHeadsMethod, data: StageData, train_fold: FoldTrainer) -> bool:
    """Fit the heads of `method` on the stage's `data`, and return whether an audit has found many wrong labels.

    Every rank must call this. Only the leader solves, so that all ranks get the same numbers. `train_fold` is as for
    `predict_out_of_fold`.
    """
    config, worker, schema = data.config, data.worker, data.dataset.schema
    encoder = data.encoder.eval()
    samples = data.with_unlabelled(as_features=True)
    train = encode_with_folds(encoder, samples, config, worker)
    val: EncodedRows | None = None
    if data.validation_loader() and len(val_samples := data.samples("val", as_features=True)) >= FEWEST_VAL_IMAGES:
        val = encode_samples(encoder, val_samples, config, worker, None).to(worker.ranks.device)

    held_out_logits = None
    has_only_labelled = len(samples) == len(data.training_samples(as_features=False))
    is_auditable = train.fold is not None and train.fold.max() + 1 == FOLDS and len(samples) >= FEWEST_IMAGES_TO_AUDIT
    is_wanted = config.wrong_labels == "audit" and method.predictor.predicts_label and schema.label.classes
    if is_wanted and is_auditable and has_only_labelled and config.backbone.frozen:
        held_out_logits = predict_out_of_fold(data, train_fold, None, concepts=False).label

    has_wrong_labels = False
    if worker.ranks.is_leader:
        train = train.to(worker.ranks.device)
        fitting = HeadFitting(is_calibrated_later=val is not None)
        worker.emit(Notice(f"Solving the heads of {'the revision' if config.revisions else config.method.name}."))
        with solver_threads(worker, train.features.numel()), torch.no_grad():
            if held_out_logits is None:
                method.solve_heads(train, fitting)
                is_checked = schema.label.findings and method.predictor.predicts_label
                if is_checked and val and isinstance(method.predictor, Correctable):
                    _warn_if_concepts_cost_auc(method.predictor, train, val, worker.emit)
            else:
                annotators = annotators_of(samples.annotations, schema, _first_annotator_column(schema, worker.emit))
                has_wrong_labels = solve_after_audit(
                    method, train, val, fitting, held_out_logits, annotators, worker.emit
                )
                if val and isinstance(method.predictor, Correctable):
                    is_right = likeliest(held_out_logits)[annotators.image] == train.label.cpu()
                    _warn_if_concepts_cost_accuracy(method.predictor, val, is_right.float().mean().item(), worker.emit)
    share_heads(method, data)
    return worker.ranks.from_leader(has_wrong_labels)


def _first_annotator_column(schema: Schema, emit: Emit) -> str | None:
    """Return the first column that may name the annotators. A wrong guess does no harm, since val tests the names."""
    columns = likely_annotator_columns(schema)
    if len(columns) > 1:
        emit(Notice(f"Any of {short_list(columns)} may name the annotators. The audit takes {columns[0]}."))
    return columns[0] if columns else None


def _warn_if_concepts_cost_accuracy(predictor: Correctable, val: EncodedRows, without: float, emit: Emit) -> None:
    """Warn if a bottleneck is much less accurate on `val` than the audit's heads are `without` concepts."""
    accuracy = (predictor.label(predictor.concepts(val.features)).argmax(1) == val.label).float().mean().item()
    if without - accuracy > NOTABLE_COST + 2 * math.sqrt(accuracy * (1 - accuracy) / len(val.label)):
        figures = f"Through the concepts the model is {accuracy:.0%} accurate, and without them about {without:.0%}."
        advice = "Add concepts that tell the classes apart, or train the recipe baseline, which gives no reasons."
        emit(Notice(f"{figures} {advice}", warning=True))


def _warn_if_concepts_cost_auc(predictor: Correctable, train: EncodedRows, val: EncodedRows, emit: Emit) -> None:
    """Warn if a bottleneck predicts the findings of `val` much worse than a linear head that is fitted on `train`."""
    direct = LabelHead(train.features.shape[1], predictor.head.label).to(train.features.device)
    fit_label_head(direct, train, HeadFitting(is_calibrated_later=True))
    through, without = (
        mean_finding_scores(score_findings(logits.cpu(), val.label.cpu())).get("auc", 0)
        for logits in (predictor.label(predictor.concepts(val.features)), direct(val.features))
    )
    if without - through > NOTABLE_COST + 0.5 / math.sqrt(len(val.label)):
        figures = f"Through the concepts the mean AUC on val is {through:.2f}, and without them {without:.2f}."
        advice = "Add concepts that show the findings, or train the recipe baseline, which gives no reasons."
        emit(Notice(f"{figures} {advice}", warning=True))


def share_heads(method: torch.nn.Module, data: StageData) -> None:
    """Give every rank's `method` the leader's weights outside the encoder. Every rank must call this."""
    heads = {name: tensor for name, tensor in method.state_dict().items() if not name.startswith("predictor.encoder.")}
    method.load_state_dict(data.worker.ranks.from_leader(snapshot(heads)), strict=False)
