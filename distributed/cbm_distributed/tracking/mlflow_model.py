"""Writes the files that make a run's model an MLflow model, and has the code that MLflow calls to run it.

Stored models name this module, so it cannot move. PyTorch is imported only when a model is loaded, because that import
is slow and tracking does not need it.
"""

import base64
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from mlflow import pyfunc
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Map, ParamSchema, ParamSpec, Schema

from cbm_core.errors import UserError
from cbm_distributed.tracking.model_environment import CONDA_ENV, PYTHON_ENV, write_environment

if TYPE_CHECKING:
    from cbm_core.inference.results import ImageResult

BATCH_SIZE = 16
FOLDER = "model"  # among the run's artifacts
DESCRIPTION = "MLmodel"
LOADER = "cbm_distributed.tracking.mlflow_model"
OVERRIDES_ONLY = (
    "This MLflow model is of an earlier release, so `corrections` override its concepts, and people's mistakes can "
    "make the label worse. `cbm deliver RUN` replaces it by one that weighs them as evidence."
)


def write_mlflow_files(card: dict[str, Any], run_id: str, folder: Path) -> Model:
    """Write the files that MLflow needs beside model.json and the weights: the signature and the environment.

    Args:
        card: The contents of the model's model.json.
        run_id: MLflow's id of the run.
        folder: Where to write the files.

    Returns:
        MLflow's description of the model.
    """
    schema = card["schema"]
    inputs = [
        ColSpec(DataType.binary, "image"),
        ColSpec(AnyType(), "corrections", required=False),  # an object, or its JSON
        ColSpec(DataType.string, "use", required=False),
    ]
    label_type = DataType.string if schema["label"]["classes"] else DataType.double
    outputs = [
        ColSpec(Array(DataType.string) if schema["label"].get("findings") else label_type, "label"),
        ColSpec(Map(DataType.double), "probabilities"),
        ColSpec(Map(DataType.double), "concepts"),
        ColSpec(AnyType(), "result"),
        ColSpec(DataType.boolean, "unfamiliar"),
    ]
    params = ParamSchema(
        [ParamSpec("explain", DataType.boolean, False), ParamSpec("min_accuracy", DataType.double, 0.0)]
    )
    labelled_by = {
        concept["name"]: concept["labelled_by"] for concept in schema["concepts"] if "labelled_by" in concept
    }
    model = Model(
        FOLDER,
        run_id,
        signature=ModelSignature(Schema([*inputs]), Schema([*outputs]), params),
        metadata={"model_labelled": labelled_by} if labelled_by else None,
    )
    pyfunc.add_to_model(model, LOADER, conda_env=CONDA_ENV, python_env=PYTHON_ENV)
    model.save(folder / DESCRIPTION)
    write_environment(card, folder)
    return model


class _load_pyfunc:
    """The model as MLflow runs it. MLflow looks for this name, and calls it with the model's folder."""

    def __init__(self, path: str) -> None:
        from cbm_core.answers.answer_file import weak_answer_model_warning
        from cbm_core.inference.service import PredictionService
        from cbm_core.saved.model import load_model
        from cbm_core.schema import unit_names

        logger = logging.getLogger(__name__)
        model = load_model(path)
        can_choose_use = "use" in Model.load(path).get_input_schema().input_names()
        self.service = PredictionService(model, None if can_choose_use else "override")
        self.unit_names = unit_names(model.schema.concepts)
        evidence = self.service.engine.evidence
        if not can_choose_use:
            logger.warning(OVERRIDES_ONLY)
        elif evidence and (notice := weak_answer_model_warning(evidence.model, None)):
            logger.warning(notice)

    def predict(self, rows: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Predict for each row, in the same way as `cbm serve`.

        Args:
            rows: The column `image` has a file's bytes, and never a path. The optional column `corrections` has values
                of concepts, and `use` says whether they are "evidence", which is the default, or an "override".
            params: With `{"explain": True}`, each result has an explanation. With `{"min_accuracy": 0.98}`, the
                label is None where the model is too unsure to promise that.

        Returns:
            A row for each image. `result` is the dict that `cbm serve` gives. `label`, `probabilities`, `concepts` and
            `unfamiliar` repeat its main parts as flat columns, in which a category is named `CONCEPT=CATEGORY`.
        """
        params = params or {}
        try:
            results = self._predict(rows, bool(params.get("explain")), params.get("min_accuracy") or None)
        except (UserError, ValueError, TypeError) as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None
        return pd.DataFrame([self._output_row(result) for result in results], rows.index)

    def _predict(self, rows: pd.DataFrame, explain: bool, min_accuracy: float | None) -> list["ImageResult"]:
        """Return the result for each of the request's rows."""
        records = rows.astype(object).where(rows.notna(), None).to_dict("records")
        queries = [
            self.service.create_query(
                _corrections(position, record.get("corrections")), record.get("use"), explain, min_accuracy
            )
            for position, record in enumerate(records)
        ]
        results = []
        for start in range(0, len(records), BATCH_SIZE):
            batch = slice(start, start + BATCH_SIZE)
            inputs = [
                self.service.read_upload(f"Row {position}", _image_bytes(position, record["image"]))
                for position, record in enumerate(records[batch], start)
            ]
            results += self.service.engine.predict(inputs, queries[batch])
        return results

    def _output_row(self, result: "ImageResult") -> dict[str, Any]:
        """Return one image's result with the columns of the model's signature."""
        from cbm_core.inference.results import concept_units

        concepts = dict(zip(self.unit_names, concept_units(result), strict=True)) if "concepts" in result else {}
        classes = self.service.model.schema.label.names if "probabilities" in result else ()
        probabilities = {name: result["probabilities"][name] for name in classes}
        return {
            "label": result.get("label"),
            "probabilities": probabilities,
            "concepts": concepts,
            "result": result,
            "unfamiliar": result.get("unfamiliar"),
        }


def _image_bytes(position: int, cell: Any) -> bytes:
    """Return the image file in a cell of the row at `position`.

    MLflow's server decodes base64 in a request's DataFrame, but not under `inputs` or `instances`.
    """
    if not isinstance(cell, bytes | bytearray):
        raise UserError(f"Row {position} has no image. Give a file's bytes, or over HTTP their base64.")
    try:
        return base64.b64decode(b"".join(bytes(cell).split()), validate=True)
    except ValueError:
        return bytes(cell)


def _corrections(position: int, cell: Any) -> dict[str, Any] | None:
    """Return the values of concepts in a cell of the row at `position`, which holds an object or its JSON."""
    from cbm_core.answers.concept_values import parse_corrections

    is_json = isinstance(cell, str) and cell.strip()[:1] in ("", "{")
    values = parse_corrections(cell) if is_json else cell
    if not isinstance(values, dict | None):
        raise UserError(
            f"The corrections of row {position} must be an object of concepts and values, or its JSON. "
            "Under `inputs`, give each column as a list."
        )
    return values
