"""Reads Label Studio's full JSON export as a table, with a row for each annotation."""

from collections.abc import Mapping, Sequence
from typing import Any

from cbm_core.errors import UserError
from cbm_core.storage.files import Location

OWN_PREFIX = "cbm_"  # of the keys in the data of cbm's own tasks that are no column, such as these two
PICTURE = "cbm_picture"  # the image itself, as a data URL
COLUMN_NAMES = "cbm_columns"  # the column for each control's name, since such a name cannot have every character
ANNOTATOR = "annotator"


def is_full_export(rows: Sequence[Mapping[str, Any]]) -> bool:
    """Return True if the JSON objects `rows` are Label Studio's tasks."""
    return bool(rows) and all(
        isinstance(row.get("data"), dict) and ("annotations" in row or "predictions" in row) for row in rows
    )


def rows_of_annotations(tasks: Sequence[Mapping[str, Any]], path: Location) -> list[dict[str, Any]]:
    """Return a row for each submitted annotation of the `tasks` in the file `path`, as JSON-MIN would have it.

    A row has its task's data, the `annotator`, and a column for each control. Skipped tasks, drafts and predictions
    give no row, so a suggestion that nobody has confirmed is never taken for an answer.
    """
    rows = []
    for number, task in enumerate(tasks, start=1):
        data = {key: value for key, value in task["data"].items() if not key.startswith(OWN_PREFIX)}
        try:
            for annotation in task.get("annotations") or ():
                if not annotation.get("was_cancelled"):
                    answers = _answers(annotation["result"], task["data"].get(COLUMN_NAMES, {}))
                    rows.append({**data, ANNOTATOR: _annotator(annotation.get("completed_by")), **answers})
        except (AttributeError, KeyError, TypeError):
            raise UserError(f"{path}: task {number} is not as Label Studio exports it. Export JSON again.") from None
    if not rows:
        raise UserError(f"{path} has Label Studio's tasks, but no submitted annotation. Export JSON after labelling.")
    return rows


def _annotator(completed_by: Any) -> Any:
    """Return who made an annotation. Depending on the export, that is a number, or an object with an address."""
    return completed_by.get("email") or completed_by.get("id") if isinstance(completed_by, dict) else completed_by


def _answers(results: Sequence[Mapping[str, Any]], column_names: Mapping[str, str]) -> dict[str, Any]:
    """Return the answer to each control, by its column. One choice is plain text, and regions are a list."""
    answers: dict[str, Any] = {}
    for result in results:
        if "from_name" not in result:  # a relation between two regions
            continue
        column, value = column_names.get(result["from_name"], result["from_name"]), result["value"]
        if list(value) == ["choices"]:
            answers[column] = value if len(value["choices"]) > 1 else next(iter(value["choices"]), None)
        elif list(value) in (["number"], ["rating"]):
            (answers[column],) = value.values()
        elif list(value) == ["text"]:
            answers[column] = " ".join(value["text"])
        else:
            sizes = {key: result[key] for key in ("original_width", "original_height") if key in result}
            answers.setdefault(column, []).append({**value, **sizes})
    return answers
