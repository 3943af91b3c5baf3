"""Copies a model's files without people's names. For an unnamed person, the copy predicts what the original does."""

import json
from pathlib import Path

from safetensors import safe_open

from cbm_core.saved.private_names import hide_names
from cbm_core.schema import Schema
from cbm_core.storage.files import Location, read_json, write_json

CARD = "model.json"
ANSWERS = "answers.safetensors"


def write_anonymous_copy(source: Location, folder: Path) -> None:
    """Copy `source`, which is a run's model.json or answers.safetensors, to `folder`."""
    write = {CARD: _copy_card, ANSWERS: _copy_answers}[source.name]
    write(source, folder / source.name)


def _copy_card(source: Location, target: Path) -> None:
    """Copy a model.json without the values of privileged columns. Version 1 stored them, and they may be names."""
    card = read_json(source)
    card["schema"] = hide_names(Schema.model_validate(card["schema"])).model_dump(mode="json")
    write_json(target, card)


def _copy_answers(source: Location, target: Path) -> None:
    """Copy an answer model without the trust in each annotator. The trust in each level of certainty stays."""
    target.write_bytes(source.read_bytes())
    with safe_open(target, "numpy") as file:
        settings = json.loads(file.metadata()["settings"])
    if private := settings.get("trust", {}).keys() - {"certainty"}:
        from cbm_core.storage.tensor_files import load_with_metadata, save_tensors  # PyTorch is slow to import

        settings["trust"] = {role: factors for role, factors in settings["trust"].items() if role not in private}
        tensors, metadata = load_with_metadata(target)
        save_tensors(target, tensors, {**metadata, "settings": json.dumps(settings)})
