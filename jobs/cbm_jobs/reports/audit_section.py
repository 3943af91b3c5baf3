"""The part of the page that shows how many labels are wrong, whose they are, and the most suspect."""

from typing import Any

from cbm_core.events import Emit
from cbm_core.saved.model import SavedModel
from cbm_core.storage.files import read_json
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.audit import AuditOptions
from cbm_distributed.worker.judges import judge_for
from cbm_jobs.noise import summaries
from cbm_jobs.noise.judging import Hardware, judged_tables
from cbm_jobs.output.audit_tables import JUDGES, confusions_text, headline, surely_worst_first
from cbm_jobs.reports.pictures import data_url
from cbm_shards.format.dataset import Dataset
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
    stored = [run.analyses / f"audit-{name}{suffix}.json" for name in ("train", "all")]
    folds = next(filter(None, (read_json(path).get("folds") for path in stored if path.is_file())), None)
    splits = dataset.manifest.splits
    needs_folds = "train" in splits and not folds and judge_for(model.config) == "folds"
    split = "train" if "train" in splits and not needs_folds else "val" if "val" in splits else scored
    if needs_folds and split == "train":
        return {"needs_folds": True, "count": 0}
    options = AuditOptions((split,), column, folds if split == "train" else None, concepts=False)
    tables = judged_tables(run, model, dataset, options, hardware, emit)
    summaries.warn_of_doubts(tables, emit)
    rows, is_real, reader = tables.labels, model.schema.label.is_real, ImageReader(dataset.samples(split), 1)
    assert rows is not None
    suspects = rows[rows["suggested"] != rows["label"]][:shown]
    pictures = [data_url(reader.whole(sample), SUSPECTS_SIDE) for sample in suspects["sample"]]
    annotators = surely_worst_first(summaries.ranked_annotators(tables))
    return {
        "needs_folds": needs_folds,
        "split": split,
        "count": len(rows),
        "is_real": is_real,
        "headline": None if is_real else headline(summaries.size_of_the_problem(rows, "label"), f"{split} labels"),
        "judge": JUDGES[tables.judge],
        "suspects": suspects.assign(picture=pictures).astype(object).fillna("").to_dict("records"),
        "column": column,
        "annotators": [{**own, "confusions": confusions_text(own.get("confusions", ()))} for own in annotators],
    }
