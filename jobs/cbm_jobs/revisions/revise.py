"""The function behind `cbm revise`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
import pandas as pd
import torch

from cbm_core.errors import UserError, short_list
from cbm_core.evaluation.metrics import Metrics, main_metrics
from cbm_core.events import Emit, Notice
from cbm_core.models.bottleneck import Bottleneck
from cbm_core.models.heads import DirectPredictor, LabelHead
from cbm_core.saved.model import SavedModel, load_model
from cbm_core.saved.run_address import find_run
from cbm_core.schema import Schema, schema_for_scoring
from cbm_core.storage.files import as_name_list, input_location, json_digest, to_location
from cbm_core.storage.tensor_files import tensors_checksum
from cbm_distributed.launch.launcher import launcher_for
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.run_data import open_data_to_score, open_run_data, permanent_store
from cbm_jobs.common.parameter_types import (
    Column,
    DataPath,
    DecimalMark,
    InputFile,
    InputFolder,
    Name,
    OutputFolder,
    RunPath,
    Shown,
)
from cbm_jobs.common.terminal import terminal
from cbm_jobs.prediction.image_batches import move_to_fastest_device
from cbm_jobs.revisions.changes import FILE_NAME, Changes
from cbm_jobs.revisions.new_classes import read_class_images, read_new_classes, refuse_twins
from cbm_jobs.revisions.refitting import with_short_rules
from cbm_jobs.revisions.requests import balancing_weights, check_strikes, struck_cells
from cbm_jobs.revisions.worker import RevisionJob
from cbm_jobs.runs.attempts import begin_attempt, damage_to_results, is_finished, record_to_resume, run_settings
from cbm_jobs.runs.run_records import opened_run
from cbm_jobs.runs.seen_images import (
    SeenImages,
    save_training_images,
    training_images_before,
    training_images_of,
    without_training_images,
)
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.table_files import TableFile

NOTABLE_LOSS = 0.03  # of accuracy


def revise(
    run: RunPath,
    out: OutputFolder,
    *,
    strike: Annotated[str, Shown("CONCEPT[@CLASS]")] | Sequence[Annotated[str, Shown("CONCEPT[@CLASS]")]] = (),
    balance: Column | None = None,
    add_classes: InputFile | pd.DataFrame | None = None,
    images: InputFolder | None = None,
    data: DataPath | None = None,
    sheet: Name | None = None,
    encoding: Name | None = None,
    decimal: DecimalMark | None = None,
    quiet: bool = False,
) -> dict[str, Metrics]:
    """Change what a finished model may use or knows, and save the result as a new run.

    Only linear heads are fitted again, on the run's stored features. A revised run can be revised further, and keeps
    its earlier changes.

    Args:
        run: A finished run's folder, a sweep's folder for its winner, or an MLflow address such as models:/birds/1.
        out: The new run's folder.
        strike: A concept, a group or a glob that the label must not depend on. With @CLASS, only that class's rule
            leaves it out.
        balance: A column of the data's metadata, such as the site. Its groups then count alike inside each class.
        add_classes: A table with a row for each class and a column for each concept. The classes that the model does
            not know are added.
        images: A folder that holds a folder of images for each added class, or for some of them.
        data: A packed data set with the model's classes. By default, the one that the run was trained on.
        sheet: The sheet to read from a workbook, if several have the columns.
        encoding: The table's encoding, such as cp1250, if the detected one is wrong.
        decimal: The decimal mark, "." or ",", if a number could be read in two ways.
        quiet: Show only warnings.

    Returns:
        The new model's metrics by split. They cover only the classes of the data.

    Raises:
        UserError: If the model's head is not linear, a name is unknown, or `out` holds another run.
    """
    strikes = as_name_list(strike)
    if images is not None and add_classes is None:
        raise UserError("--images are those of the classes that --add-classes names.")
    if not (strikes or balance or add_classes is not None):
        raise UserError("Say what to change, with --strike, --balance or --add-classes.")
    source, target = RunFolder(to_location(find_run(run))), RunFolder(to_location(out))
    model = load_model(source.path)
    _check_model(model, changes_concepts=bool(strikes) or add_classes is not None, adds=add_classes is not None)
    if images is not None:
        model.schema.require_images("--images")
    changes = _changes_so_far(model, source)
    start = tensors_checksum(model.predictor.state_dict())
    schema = model.schema
    dataset, is_other_data = open_run_data(source.path, data)
    _check_data(dataset, schema, len(changes.added_concepts))
    seen = training_images_of(source, dataset) if is_other_data else training_images_before(source)
    steps = [f"without {request}" for request in strikes] + ([f"balanced by {balance}"] if balance else [])

    with terminal(quiet) as emit:
        open_data_to_score(source.path, data, None, quiet=True)  # refuses data whose test images may not be new
        added: list[str] = []
        if add_classes is not None:
            added, rows = read_new_classes(TableFile(add_classes, sheet, encoding, decimal), schema, emit)
            move_to_fastest_device(model, with_heads=False)
            examples = read_class_images(None if images is None else input_location(images), added, model, emit)
            changes = _with_classes(changes, rows, examples.features, examples.label)
            seen = SeenImages(np.concatenate([seen.signatures, examples.signatures]), seen.unknown)
            label = schema.label.model_copy(update={"classes": (*schema.label.classes, *added)})
            schema = schema.model_copy(update={"label": label})
            steps += [f"with the class {name}" for name in added]
        is_struck = changes.is_struck | struck_cells(strikes, schema)
        changes = replace(changes, is_struck=is_struck, balance=balance or changes.balance)
        coding = schema_for_scoring(schema, dataset.schema, with_concepts=bool(schema.concepts))
        if isinstance(model.predictor, Bottleneck):
            check_strikes(strikes, changes.is_struck, model.predictor.varies, schema)
            train = Dataset(dataset.folder, coding).samples("train").annotations
            concepts = torch.from_numpy(train.concepts)
            if added:
                refuse_twins(changes, len(added), schema, torch.from_numpy(train.label), concepts)
            changes = with_short_rules(changes, model.predictor, concepts, len(added))
        if changes.balance:
            balancing_weights(dataset, changes.balance, model.config, emit)

        config = model.config.model_copy(update={"revisions": (*model.config.revisions, *steps)})
        checksum = json_digest([start, changes.digest(), json_digest(seen.signatures.tobytes().hex())])
        resources = resolve_resources(1, None, None)

        def begin() -> None:
            record = target.record()
            if record and record.settings.get("backbone.checksum") != checksum and record.status != "FAILED":
                raise UserError(f"{out} holds a run with other settings. Choose another --out.")
            record_to_resume(target, run_settings(config, dataset, checksum))
            if damage_to_results(target):
                (target.path / "metrics.json").unlink()
            if not is_finished(target):
                begin_attempt(target, "revised", config, dataset, checksum, permanent_store(source), resources)

        with opened_run(target, begin, emit):
            if is_finished(target):
                emit(Notice(f"{out} is already finished."))
                return target.metrics() or {}
            unseen = without_training_images(dataset, seen, target.store(), emit)
            save_training_images(target, config, unseen, seen)
            changes.save(target.path)
            job = RevisionJob(source.path, target.path, target.store(), unseen.folder, config, schema, coding, changes)
            metrics = launcher_for(resources).run(job.run, emit)
        if unseen is dataset and not is_other_data:
            _say_what_changed(source, metrics, main_metrics(schema, model.predictor)[0], added, emit)
    return metrics


def _check_model(model: SavedModel, changes_concepts: bool, adds: bool) -> None:
    """Raise a UserError unless `model` can be revised in these ways."""
    predictor, config = model.predictor, model.config
    name = config.method.name
    if model.schema.label.findings:
        model.schema.label.require_classes("A revision")
    if adds and model.schema.label.is_ordinal:
        raise UserError("--add-classes cannot say where a new grade lies. Pack all grades, and train again.")
    if changes_concepts and type(predictor) is not Bottleneck:
        raise UserError(f"--strike and --add-classes need a plain bottleneck, such as sequential, and this is {name}.")
    head = getattr(predictor, "head", None)
    if type(predictor) not in (Bottleneck, DirectPredictor) or not isinstance(head, LabelHead) or len(head.layers) > 1:
        raise UserError(f"Only a model whose label has one linear head can be revised, and this {name} is not one.")
    if config.retrain:
        raise UserError("This model has trained on val, as retrain=true asks, so a revision could not be calibrated.")
    if adds and model.schema.label.is_real:
        raise UserError(f"--add-classes needs a model of classes, and {model.schema.label.name} is real.")


def _check_data(dataset: Dataset, schema: Schema, added: int) -> None:
    """Raise a UserError unless `dataset` can teach all that a model with this `schema` was trained on."""
    dataset.split("train")
    trained = schema.label.classes[: len(schema.label.classes) - added]
    if lacking := [name for name in trained if name not in dataset.schema.label.classes]:
        raise UserError(f"{dataset.folder} lacks classes of the model, which it would forget: {short_list(lacking)}.")
    if schema.concepts and not dataset.schema.concepts:
        raise UserError(f"{dataset.folder} has no concepts, and the model was trained with them.")


def _changes_so_far(model: SavedModel, run: RunFolder) -> Changes:
    """Return the changes that `model` already has. A sparse head keeps the concepts that each rule leaves out."""
    predictor = model.predictor
    if model.config.revisions:
        if not (run.path / FILE_NAME).is_file():
            raise UserError(f"{run.path} lacks the record of its changes. Revise the run's own folder.")
        return Changes.read(run.path)
    is_struck = torch.zeros(len(model.schema.label.classes) or 1, len(model.schema.concepts), dtype=torch.bool)
    if isinstance(predictor, Bottleneck):
        weight = predictor.head.get_parameter("layers.0.weight").detach().abs()
        size = torch.zeros(is_struck.shape).index_add_(1, predictor.layout.concept_of_unit, weight)
        is_struck = (size == 0) & predictor.varies
    return Changes.none(is_struck, predictor.encoder.width, is_sparse=bool(is_struck.any()))


def _with_classes(changes: Changes, rows: torch.Tensor, features: torch.Tensor, label: torch.Tensor) -> Changes:
    """Return `changes` with more classes: their `rows` of concepts, and the `features` and `label` of their images."""
    return replace(
        changes,
        is_struck=torch.cat([changes.is_struck, changes.is_struck.all(0).expand(len(rows), -1)]),
        added_concepts=torch.cat([changes.added_concepts, rows]),
        added_features=torch.cat([changes.added_features, features]),
        added_label=torch.cat([changes.added_label, label + len(changes.added_concepts)]),
    )


def _say_what_changed(
    source: RunFolder, metrics: dict[str, Metrics], metric: str, added: list[str], emit: Emit
) -> None:
    """Compare the revised model's `metric` on val with that of its `source`, and say what no score covers."""
    before = (source.metrics() or {}).get("val", {}).get(metric)
    if before is not None and "val" in metrics:
        after = metrics["val"][metric]
        text = f"On val, {metric} is {after:.3f}. " + (
            "That is unchanged." if after == before else f"It was {before:.3f}."
        )
        text += " Val has also set how readily an added class is predicted, so judge by test." if added else ""
        emit(Notice(text, warning=metric == "accuracy" and before - after > NOTABLE_LOSS))
    if added:
        emit(
            Notice(f"No score covers {short_list(added, 3)}, so the model promises no accuracy. Try it on new images.")
        )
