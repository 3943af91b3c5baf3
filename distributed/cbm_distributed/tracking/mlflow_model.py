"""The files that make a run's model an MLflow model, and what MLflow calls to load and run it."""

import json
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from mlflow import pyfunc
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import ColSpec, DataType, Map, Schema

from cbm_core.errors import UserError

FOLDER = "model"  # among the run's artifacts
DESCRIPTION = "MLmodel"
LOADER = "cbm_distributed.tracking.mlflow_model"  # stored models name it, so it cannot move
REQUIREMENTS, PYTHON_ENV = "requirements.txt", "python_env.yaml"


def describe_model(card: dict[str, Any], run_id: str, folder: Path) -> Model:
    """Write to `folder` what MLflow needs beside model.json and the weights."""
    schema = card["schema"]
    inputs = [ColSpec(DataType.binary, "image"), ColSpec(DataType.string, "corrections", required=False)]
    outputs = [ColSpec(DataType.string if schema["label"]["classes"] else DataType.double, "label")]
    outputs += [ColSpec(Map(DataType.double), name) for name in ("probabilities", "concepts")]
    marked = {own["name"]: own["labelled_by"] for own in schema["concepts"] if "labelled_by" in own}
    model = Model(
        FOLDER,
        run_id,
        signature=ModelSignature(Schema([*inputs]), Schema([*outputs])),
        metadata={"model_labelled": marked} if marked else None,
    )
    pyfunc.add_to_model(model, LOADER, python_env=PYTHON_ENV)
    model.save(folder / DESCRIPTION)
    extra = "[transformers]" * card["config"]["backbone"]["name"].startswith("transformers:")
    (folder / REQUIREMENTS).write_text(f"cbm-tram{extra}=={metadata.version('cbm-tram')}\n")
    environment = {"python": platform.python_version(), "dependencies": [f"-r {REQUIREMENTS}"]}
    (folder / PYTHON_ENV).write_text(yaml.safe_dump(environment | {"build_dependencies": ["pip"]}))
    return model


class _load_pyfunc:  # MLflow's name for it
    def __init__(self, path: str) -> None:
        from cbm_core.saved.model import load_model  # PyTorch is slow to import, and tracking does not need it

        self.model = load_model(path)

    def predict(self, rows: pd.DataFrame, params: object = None) -> pd.DataFrame:
        """An image is its file's bytes, and never a path. Corrections are a JSON object."""
        from cbm_core.images.uploads import checked_upload

        texts = rows["corrections"].fillna("") if "corrections" in rows else pd.Series("", rows.index)
        results: dict[int, dict[str, Any]] = {}
        for text, positions in texts.groupby(texts.to_numpy()).indices.items():
            try:
                images = [checked_upload(f"Row {n}", bytes(memoryview(rows["image"].iloc[n]))) for n in positions]
                known = {name: value for name, value in dict(json.loads(text or "{}")).items() if value is not None}
                labels, probabilities, concepts = self.model(images, known)
            except (UserError, ValueError, TypeError) as error:
                raise MlflowException.invalid_parameter_value(str(error)) from None
            for n, position in enumerate(positions):
                tables = {"probabilities": probabilities, "concepts": concepts}
                results[position] = {"label": labels and labels[n]}
                results[position] |= {k: {} if own is None else own.iloc[n].to_dict() for k, own in tables.items()}
        return pd.DataFrame([results[position] for position in range(len(rows))], rows.index)
