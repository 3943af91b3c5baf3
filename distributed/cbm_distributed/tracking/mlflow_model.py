"""The files that make a run's model an MLflow model, and what MLflow calls to load and run it."""

import base64
import logging
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow import pyfunc
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, ColSpec, DataType, Map, Schema

from cbm_core.errors import UserError, check_choice
from cbm_distributed.tracking.model_environment import CONDA_ENV, PYTHON_ENV, write_environment

FOLDER = "model"  # among the run's artifacts
DESCRIPTION = "MLmodel"
LOADER = "cbm_distributed.tracking.mlflow_model"  # stored models name it, so it cannot move
OVERRIDES_ONLY = (
    "This MLflow model is of an earlier release, so `corrections` override its concepts, and people's mistakes can "
    "make the label worse. `cbm deliver RUN` replaces it by one that weighs them as evidence."
)


def describe_model(card: dict[str, Any], run_id: str, folder: Path) -> Model:
    """Write to `folder` what MLflow needs beside model.json and the weights."""
    schema = card["schema"]
    inputs = [
        ColSpec(DataType.binary, "image"),
        ColSpec(AnyType(), "corrections", required=False),  # an object, or its JSON
        ColSpec(DataType.string, "use", required=False),
    ]
    outputs = [ColSpec(DataType.string if schema["label"]["classes"] else DataType.double, "label")]
    outputs += [ColSpec(Map(DataType.double), name) for name in ("probabilities", "concepts")]
    marked = {own["name"]: own["labelled_by"] for own in schema["concepts"] if "labelled_by" in own}
    model = Model(
        FOLDER,
        run_id,
        signature=ModelSignature(Schema([*inputs]), Schema([*outputs])),
        metadata={"model_labelled": marked} if marked else None,
    )
    pyfunc.add_to_model(model, LOADER, conda_env=CONDA_ENV, python_env=PYTHON_ENV)
    model.save(folder / DESCRIPTION)
    write_environment(card, folder)
    return model


class _load_pyfunc:  # MLflow's name for it
    def __init__(self, path: str) -> None:
        from cbm_core.saved.model import load_model  # PyTorch is slow to import, and tracking does not need it

        self.model, self.use = load_model(path), "evidence"
        if "use" not in Model.load(path).get_input_schema().input_names():  # its requests have no way to choose
            self.use = "override"
            logging.getLogger(__name__).warning(OVERRIDES_ONLY)

    def predict(self, rows: pd.DataFrame, params: object = None) -> pd.DataFrame:
        """A row has an image's bytes (never a path), and optionally `corrections` and their `use`."""
        try:
            return self._predict(rows)
        except (UserError, ValueError, TypeError) as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None

    def _predict(self, rows: pd.DataFrame) -> pd.DataFrame:
        from cbm_core.answers.answer_file import has_answer_model
        from cbm_core.answers.uses import USES

        records = rows.astype(object).where(rows.notna(), None).to_dict("records")
        positions_by_use: dict[str, list[int]] = {}
        for position, record in enumerate(records):
            check_choice("use", use := record.get("use") or self.use, USES)
            positions_by_use.setdefault(use, []).append(position)
        results: dict[int, dict[str, Any]] = {}
        for use, positions in positions_by_use.items():
            images = [_image(position, records[position]["image"]) for position in positions]
            values = [_values(position, records[position].get("corrections")) for position in positions]
            weighs = use == "evidence" and (any(values) or has_answer_model(self.model, self.model.folder))
            outputs = self.model(images, answers=values) if weighs else self.model(images, values)
            for row, position in enumerate(positions):
                results[position] = {
                    "label": outputs.labels[row] if outputs.labels else None,
                    "probabilities": _row(outputs.probabilities, row),
                    "concepts": _row(outputs.concepts, row),
                }
        return pd.DataFrame([results[position] for position in range(len(rows))], rows.index)


def _image(position: int, cell: Any) -> bytes:
    """MLflow's server decodes base64 in a request's DataFrame, and leaves it as it is under `inputs` or `instances`."""
    from cbm_core.images.uploads import checked_upload

    if not isinstance(cell, bytes | bytearray):
        raise UserError(f"Row {position} has no image. Give a file's bytes, or over HTTP their base64.")
    try:
        content = base64.b64decode(b"".join(bytes(cell).split()), validate=True)
    except ValueError:
        content = bytes(cell)
    return checked_upload(f"Row {position}", content)


def _values(position: int, cell: Any) -> dict[str, Any]:
    from cbm_core.answers.concept_values import parse_corrections

    is_json = isinstance(cell, str) and cell.strip()[:1] in ("", "{")
    values = parse_corrections(cell) if is_json else cell
    if not isinstance(values, dict | None):
        raise UserError(
            f"The corrections of row {position} must be an object of concepts and values, or its JSON. "
            "Under `inputs`, give each column as a list."
        )
    return values or {}


def _row(table: pd.DataFrame | None, row: int) -> dict[Any, Any]:
    return {} if table is None else table.iloc[row].to_dict()
