"""Copies of a model's files without people's names. They predict what the originals do for an unnamed person."""

import json
from pathlib import Path

from safetensors import safe_open

from cbm_core.storage.files import Location, read_json, write_json

CARD = "model.json"
ANSWERS = "answers.safetensors"


def write_anonymous_copy(source: Location, folder: Path) -> None:
    """Copy `source`, which is a run's model.json or answers.safetensors, to `folder`."""
    write = {CARD: _copy_card, ANSWERS: _copy_answers}[source.name]
    write(source, folder / source.name)


def _copy_card(source: Location, target: Path) -> None:
    """Any privileged column may name people. Only the number of its values is needed to build the model."""
    card = read_json(source)
    for column in card["schema"].get("privileged", ()):
        if values := column.get("categories"):
            column["categories"] = [f"(hidden {number})" for number in range(len(values))]
    write_json(target, card)


def _copy_answers(source: Location, target: Path) -> None:
    """Leave out how far each annotator is trusted, and keep how far each level of certainty is."""
    target.write_bytes(source.read_bytes())
    with safe_open(target, "numpy") as file:
        settings = json.loads(file.metadata()["settings"])
    if private := settings.get("trust", {}).keys() - {"certainty"}:
        from cbm_core.storage.tensor_files import load_with_metadata, save_tensors  # PyTorch is slow to import

        settings["trust"] = {role: factors for role, factors in settings["trust"].items() if role not in private}
        tensors, metadata = load_with_metadata(target)
        save_tensors(target, tensors, {**metadata, "settings": json.dumps(settings)})
