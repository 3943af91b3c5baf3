"""The section of the page that shows how many labels are wrong, the unreliable annotators, and the suspect labels."""

from functools import partial
from typing import Any

from cbm_core.config import RunConfig
from cbm_core.events import Emit, ignore_event
from cbm_core.ranks import Worker
from cbm_core.saved.model import SavedModel
from cbm_core.storage.files import Location, read_json
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.judges import fold_config, judge_for
from cbm_distributed.worker.stage_plan import plan_stages
from cbm_distributed.worker.stage_runner import StageNotStored, StageRunner
from cbm_distributed.worker.torch_settings import torch_settings
from cbm_jobs.analyses.run_data import make_launch, open_feature_store
from cbm_jobs.common.pictures import data_url, read_packed_image
from cbm_jobs.label_noise import summaries
from cbm_jobs.label_noise.display import JUDGE_DESCRIPTIONS, confusions_text, describe_noise, least_reliable_first
from cbm_jobs.label_noise.judging import Hardware, compute_audit_tables
from cbm_jobs.label_noise.worker import AuditOptions, config_for_whole_train_split
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.folds import Fold

SUSPECTS_SIDE = 256


def audit_section(
    run: RunFolder,
    model: SavedModel,
    dataset: Dataset,
    scored_split: str,
    suffix: str,
    annotator_column: str | None,
    suspect_count: int,
    hardware: Hardware,
    emit: Emit,
) -> dict[str, Any]:
    """Audit the train labels, and return the section's data.

    A report never trains. If judging the train labels needs networks that were trained on folds, and `cbm audit`
    has not stored those, it audits a split that the model has not trained on.

    Args:
        run: The run's folder, where `cbm audit` may have stored folds and a person's review.
        model: The run's model.
        dataset: The data to audit.
        scored_split: The split that the page scores. It is audited if neither train nor val can be.
        suffix: Ends the names of the run's analyses on this data. It is empty for the run's own data.
        annotator_column: The privileged column of annotators, if there is one.
        suspect_count: How many of the most suspect labels to show.
        hardware: The workers that run the model.
        emit: Gets progress and warnings.
    """
    folds = next(filter(None, (audit.get("folds") for audit in _stored_audits(run, "train", suffix))), None)
    if folds and not _are_folds_stored(run, model, dataset, folds, hardware):
        folds = None
    splits = dataset.manifest.splits
    needs_folds = "train" in splits and not folds and judge_for(model.config) == "folds"
    if "train" in splits and not needs_folds:
        split = "train"
    elif "val" in splits:
        split = "val"
    else:
        split = scored_split
    if needs_folds and split == "train":
        return {"needs_folds": True, "can_narrow": False, "count": 0}
    options = AuditOptions((split,), annotator_column, folds if split == "train" else None, concepts=False)
    tables = compute_audit_tables(run, model, dataset, options, hardware, emit, trains_folds=False)
    summaries.warn_of_weak_judge(tables, emit)
    rows = tables.labels
    assert rows is not None
    is_real = model.schema.label.is_real
    suspects = rows[rows["suggested"] != rows["label"]][:suspect_count]
    pictures = [
        data_url(read_packed_image(dataset.samples(split), sample), SUSPECTS_SIDE) for sample in suspects["sample"]
    ]
    annotators = least_reliable_first(summaries.ranked_annotators(tables))
    size = None if is_real else _reviewed_size(run, split, suffix) or summaries.summarise_noise(rows, "label")
    return {
        "needs_folds": needs_folds,
        "split": split,
        "count": len(rows),
        "is_real": is_real,
        "headline": size and describe_noise(size, f"{split} labels"),
        "can_narrow": bool(size and not size["reviewed"] and split == "train"),
        "judge": JUDGE_DESCRIPTIONS[tables.judge],
        "suspects": suspects.assign(picture=pictures).astype(object).fillna("").to_dict("records"),
        "column": annotator_column,
        "annotators": [{**row, "confusions": confusions_text(row.get("confusions", ()))} for row in annotators],
    }


def _stored_audits(run: RunFolder, split: str, suffix: str) -> list[dict[str, Any]]:
    """Return the results of `cbm audit` in the run's folder that cover this split."""
    paths = [run.analyses / f"audit-{name}{suffix}.json" for name in (split, "all")]
    return [read_json(path) for path in paths if path.is_file()]


def _reviewed_size(run: RunFolder, split: str, suffix: str) -> dict[str, Any] | None:
    """Return the range of wrong labels after the largest review by a person, or None if there was no review."""
    sizes = [audit.get("splits", {}).get(split, {}) for audit in _stored_audits(run, split, suffix)]
    return max((size for size in sizes if size.get("reviewed")), key=lambda size: size["reviewed"], default=None)


def _are_folds_stored(run: RunFolder, model: SavedModel, dataset: Dataset, count: int, hardware: Hardware) -> bool:
    """Return whether the `count` networks that `cbm audit` trained on folds are still stored, and can be reused."""
    launch = make_launch(run.path, dataset, resolve_resources(1, hardware.cpus_per_worker, hardware.gpus_per_worker))
    with open_feature_store(run) as store:
        return launch(partial(_can_reuse_folds, model.config, dataset.folder, store, count), ignore_event)


def _can_reuse_folds(run_config: RunConfig, data: Location, store: Location, count: int, worker: Worker) -> bool:
    """On a worker, try to load each fold's stage without training it, and return whether all are there."""
    config = fold_config(config_for_whole_train_split(run_config))
    try:
        with torch_settings(config, worker):
            for number in range(count):
                runner = StageRunner(Dataset(data), store, worker, fold=Fold(number, count), reuses_only=True)
                runner.train(plan_stages(config))
    except StageNotStored:
        return False
    return True
