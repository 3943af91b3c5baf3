"""The part of the page that shows how many labels are wrong, whose they are, and the most suspect."""

from functools import partial
from typing import Any

from cbm_core.config import RunConfig
from cbm_core.events import Emit, ignore
from cbm_core.ranks import Worker
from cbm_core.saved.model import SavedModel
from cbm_core.storage.files import Location, read_json
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.judges import fold_config, judge_for
from cbm_distributed.worker.stage_plan import plan_stages
from cbm_distributed.worker.stage_runner import StageNotStored, StageRunner
from cbm_distributed.worker.training import torch_settings
from cbm_jobs.analyses.analysis import feature_store, launch_for
from cbm_jobs.label_noise import summaries
from cbm_jobs.label_noise.display import JUDGES, confusions_text, headline, surely_worst_first
from cbm_jobs.label_noise.judging import Hardware, judged_tables
from cbm_jobs.label_noise.worker import AuditOptions, on_all_of_train
from cbm_jobs.reports.pictures import data_url
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.folds import Fold
from cbm_shards.images.image_reader import ImageReader

SUSPECTS_SIDE = 256


def audit_section(
    run: RunFolder,
    model: SavedModel,
    dataset: Dataset,
    scored: str,
    suffix: str,
    column: str | None,
    shown: int,
    hardware: Hardware,
    emit: Emit,
) -> dict[str, Any]:
    """A page never starts the training of folds. Without them, it shows the labels of a split that was held out."""
    folds = next(filter(None, (audit.get("folds") for audit in _stored_audits(run, "train", suffix))), None)
    if folds and not _has_folds(run, model, dataset, folds, hardware):
        folds = None
    splits = dataset.manifest.splits
    needs_folds = "train" in splits and not folds and judge_for(model.config) == "folds"
    split = "train" if "train" in splits and not needs_folds else "val" if "val" in splits else scored
    if needs_folds and split == "train":
        return {"needs_folds": True, "can_narrow": False, "count": 0}
    options = AuditOptions((split,), column, folds if split == "train" else None, concepts=False)
    tables = judged_tables(run, model, dataset, options, hardware, emit, trains_folds=False)
    summaries.warn_of_doubts(tables, emit)
    rows, is_real, reader = tables.labels, model.schema.label.is_real, ImageReader(dataset.samples(split), 1)
    assert rows is not None
    suspects = rows[rows["suggested"] != rows["label"]][:shown]
    pictures = [data_url(reader.whole(sample), SUSPECTS_SIDE) for sample in suspects["sample"]]
    annotators = surely_worst_first(summaries.ranked_annotators(tables))
    size = None if is_real else _reviewed_size(run, split, suffix) or summaries.size_of_the_problem(rows, "label")
    return {
        "needs_folds": needs_folds,
        "split": split,
        "count": len(rows),
        "is_real": is_real,
        "headline": size and headline(size, f"{split} labels"),
        "can_narrow": bool(size and not size["reviewed"] and split == "train"),
        "judge": JUDGES[tables.judge],
        "suspects": suspects.assign(picture=pictures).astype(object).fillna("").to_dict("records"),
        "column": column,
        "annotators": [{**row, "confusions": confusions_text(row.get("confusions", ()))} for row in annotators],
    }


def _stored_audits(run: RunFolder, split: str, suffix: str) -> list[dict[str, Any]]:
    """The results of `cbm audit` that cover this split."""
    paths = [run.analyses / f"audit-{name}{suffix}.json" for name in (split, "all")]
    return [read_json(path) for path in paths if path.is_file()]


def _reviewed_size(run: RunFolder, split: str, suffix: str) -> dict[str, Any] | None:
    """The range of wrong labels as a person's review has narrowed it, if there was one."""
    sizes = [audit.get("splits", {}).get(split, {}) for audit in _stored_audits(run, split, suffix)]
    return max((size for size in sizes if size.get("reviewed")), key=lambda size: size["reviewed"], default=None)


def _has_folds(run: RunFolder, model: SavedModel, dataset: Dataset, count: int, hardware: Hardware) -> bool:
    """True if the networks that `cbm audit` trained are still stored, and can be reused as they are."""
    launch = launch_for(run.path, dataset, resolve_resources(1, hardware.cpus_per_worker, hardware.gpus_per_worker))
    with feature_store(run) as store:
        return launch(partial(_can_reuse_folds, model.config, dataset.folder, store, count), ignore)


def _can_reuse_folds(run_config: RunConfig, data: Location, store: Location, count: int, worker: Worker) -> bool:
    config = fold_config(on_all_of_train(run_config))
    try:
        with torch_settings(config, worker):
            for number in range(count):
                runner = StageRunner(Dataset(data), store, worker, fold=Fold(number, count), reuses_only=True)
                runner.train(plan_stages(config))
    except StageNotStored:
        return False
    return True
