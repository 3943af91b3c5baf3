"""Keeps the values of privileged columns, such as annotators' names, out of model.json.

A model gets shared, and it predicts without those values. They stay in the run's privileged.json, for the audit and for
`init_from`.
"""

from cbm_core.errors import Damaged
from cbm_core.schema import Schema
from cbm_core.storage.files import Location, read_versioned_json, write_json

FORMAT_VERSION = 1
FILE_NAME = "privileged.json"


def hide_names(schema: Schema) -> Schema:
    """Return the schema with a numbered stand-in for each value of a categorical privileged column."""
    stand_ins = {
        column.name: [f"(hidden {number + 1})" for number in range(len(column.categories))]
        for column in schema.privileged
    }
    return _with_categories(schema, stand_ins)


def save_names(schema: Schema, run: Location) -> None:
    """Write the real values of the categorical privileged columns in `schema` to the folder `run`, if it has any."""
    if names := {column.name: column.categories for column in schema.privileged if column.categories}:
        write_json(run / FILE_NAME, {"format_version": FORMAT_VERSION, "categories": names})


def restore_names(schema: Schema, run: Location) -> Schema:
    """Return `schema` with the real values in place of the stand-ins, if the folder `run` has the file of values."""
    if not schema.privileged or not (path := run / FILE_NAME).is_file():
        return schema
    restored = _with_categories(schema, read_versioned_json(path, FORMAT_VERSION).get("categories", {}))
    if hide_names(restored) != hide_names(schema):
        raise Damaged(f"{path} does not belong to the model beside it. Copy it again, or remove it.")
    return restored


def _with_categories(schema: Schema, categories: dict[str, list[str]]) -> Schema:
    """Return the schema with these `categories`, which are by the name of a privileged column."""
    columns = [
        column.model_copy(update={"categories": tuple(categories.get(column.name, ()))}) for column in schema.privileged
    ]
    return schema.model_copy(update={"privileged": tuple(columns)})
