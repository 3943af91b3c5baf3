"""Writes an audit's spot check and its suspects as tasks for Label Studio."""

from typing import Any

import pandas as pd

from cbm_core.schema import Schema
from cbm_core.storage.files import Location
from cbm_jobs.common.label_studio import Control, ReviewTask, write_project
from cbm_jobs.label_noise.output_files import REVIEWED
from cbm_jobs.label_noise.returned_rows import DROP
from cbm_jobs.label_noise.spot_checks import item_columns, sample_numbers
from cbm_shards.format.dataset import Dataset

MOST_SUSPECTS = 300  # beside the spot check. It is a few hours' work, and keeps the file small enough to import
IN_WORDS = {"0": "no", "1": "yes"}


def write_review_tasks(folder: Location, noun: str, rows: pd.DataFrame, dataset: Dataset) -> str:
    """Write a task for each item of the spot check, and then for the disputed ones. Return a sentence about them.

    Args:
        folder: Where to write the tasks and the labelling config.
        noun: "label", "finding" or "concept".
        rows: That table of the audit, the most suspect first.
        dataset: The audited data.
    """
    schema = dataset.schema
    given = "label" if noun == "label" else "value"
    disputed = rows[rows["suggested"] != rows[given]].drop_duplicates(item_columns(rows))[:MOST_SUSPECTS]
    spot_check = rows.loc[sample_numbers(rows).dropna().sort_values().index] if "random" in rows else rows[:0]
    chosen = pd.concat([spot_check, disputed]).drop_duplicates(item_columns(rows)).astype(object)
    choices: list[str] | None = None
    if noun != "label":
        choices = [] if noun == "concept" else ["yes", "no", DROP]
    elif schema.label.classes:
        choices = list(dict.fromkeys([*schema.label.classes, DROP]))
    hint = "" if choices is None else f" Choose {DROP} if you cannot tell."
    control = Control(REVIEWED, f"What is right?{hint}", choices)
    tasks = [_task(row, noun, schema) for row in chosen.to_dict("records")]
    return write_project(folder, f"{noun}s", dataset, [control], tasks)


def _task(row: dict[str, Any], noun: str, schema: Schema) -> ReviewTask:
    """Return the task for one `row` of the audit's table."""
    image = row["image"]
    if noun == "label":
        heading = f"{image} is labelled {row['label']}"
        data = {"image": image, "label": row["label"]}
        return ReviewTask(row["split"], row["sample"], heading, data, {REVIEWED: row["suggested"]})
    name = row["concept"]
    categories = next((concept.categories for concept in schema.concepts if concept.name == name), ())
    given, suggested = (row[key] if categories else IN_WORDS[row[key]] for key in ("value", "suggested"))
    choices = list(dict.fromkeys([*(categories or ("yes", "no")), DROP])) if noun == "concept" else []
    data = {"image": image, noun: name, "value": given}
    heading = f"{name}: {image} is labelled {given}"
    return ReviewTask(row["split"], row["sample"], heading, data, {REVIEWED: suggested}, choices)
