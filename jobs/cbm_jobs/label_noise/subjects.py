"""What an audit looks at, and who judges it: a run's model on its data, or another model's probabilities."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cbm_core.errors import UserError
from cbm_core.events import Emit
from cbm_core.images.inputs import is_path
from cbm_core.saved.model import load_model
from cbm_core.saved.run_address import find_run
from cbm_core.storage.files import PathLike, to_location
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.run_data import open_data_to_score, open_run_data
from cbm_jobs.label_noise.judging import (
    AuditTables,
    Hardware,
    compute_audit_tables,
    resolve_splits,
    tables_from_probabilities,
)
from cbm_jobs.label_noise.outside_labels import OutsideLabels
from cbm_jobs.label_noise.outside_probabilities import read_probabilities
from cbm_jobs.label_noise.worker import AuditOptions
from cbm_shards.format.annotators import annotator_column
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.table_files import TableFile

WHOLE_TABLE = "all"  # stands in the column `split` for a table of labels, whose splits play no part


class AuditSubject(NamedTuple):
    """The data of an audit, and the slow step that scores it."""

    dataset: Dataset
    whole_dataset: Dataset  # a review may also name images that the judge has trained on
    annotator: str | None  # the privileged column that names the annotators
    compute_tables: Callable[[], AuditTables]
    judges_label: bool = True
    judges_concepts: bool = False
    is_table: bool = False  # whether the labels came as a table or an array
    run: PathLike | None = None
    suffix: str = ""  # ends the names of the run's analyses on this data


def subject_of_run(
    run: Any,
    data: PathLike | None,
    split: str,
    annotator: str | None,
    folds: int | None,
    hardware: Hardware,
    quiet: bool,
    emit: Emit,
) -> AuditSubject:
    """Return the audit of a run's data by models like the run's. `audit` explains the arguments."""
    if not is_path(run) or ("://" not in str(run) and to_location(run).is_file()):
        raise UserError("These labels need a judge. Give another model's --probabilities, or audit a run.")
    run = find_run(run)
    model = load_model(run)
    dataset, suffix = open_data_to_score(run, data, None, quiet)
    column = annotator_column(dataset.schema, annotator)
    options = AuditOptions(resolve_splits(dataset, split), column, folds, concepts=True)
    compute = partial(compute_audit_tables, RunFolder(to_location(run)), model, dataset, options, hardware, emit)
    judges = model.predictor.predicts_label, model.predictor.predicts_concepts
    return AuditSubject(dataset, open_run_data(run, data)[0], column, compute, *judges, run=run, suffix=suffix)


def subject_of_probabilities(
    labels: OutsideLabels, probabilities: Any, split: str, annotator: str | None, reading: TableFile, emit: Emit
) -> AuditSubject:
    """Return the audit of `labels` by another model's `probabilities`. `audit` explains the other arguments."""
    is_table = labels.image_of_row is not None
    if is_table and split not in ("train", "all"):
        raise UserError("A table of labels is audited whole. Leave out --split.")
    splits = resolve_splits(labels.dataset, split)
    dataset, logits = read_probabilities(probabilities, labels, splits, reading, emit)
    column = annotator_column(dataset.schema, annotator)
    compute = partial(tables_from_probabilities, dataset, logits, column, emit)
    return AuditSubject(dataset, dataset, column, compute, is_table=is_table)
