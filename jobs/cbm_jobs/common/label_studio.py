"""Writes a Label Studio project: tasks with our suggestions filled in, and the labelling config that matches them.

Each task holds its image as a data URL, so Label Studio needs no storage set up, and also shows DICOM and 16-bit
images. `cbm_shards.tables.label_studio_tasks` reads the export back.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

from cbm_core.errors import UserError
from cbm_core.storage.files import Location, write_text
from cbm_core.storage.overwriting import check_replaceable
from cbm_jobs.common.pictures import data_url, read_packed_image
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.label_studio_tasks import COLUMN_NAMES, PICTURE

LONGEST_SIDE = 1024
MODEL_VERSION = "cbm-tram"
HEADING = "cbm_heading"  # in a task's data, the text above the image
CHOICES = "cbm_choices"  # in a task's data, the choices of a control whose choices differ between tasks
SHOWN = "shown"  # the name of the tag that shows the image, or the id of an embedding


class Control(NamedTuple):
    """One thing that a person fills in."""

    column: str  # that it becomes in the export
    title: str
    choices: Sequence[str] | None  # None for a number. Empty if each task has its own


class ReviewTask(NamedTuple):
    """One image to look at."""

    split: str
    sample: int  # its position in the split
    heading: str
    data: Mapping[str, Any]  # the cells that come back unchanged in the export
    suggestions: Mapping[str, str | float]  # by a control's column
    choices: Sequence[str] = ()


def check_project_folder(folder: Location) -> None:
    """Raise a `UserError` unless projects can be written in `folder` without replacing anything of the user's."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. --label-studio names a folder for the tasks and the labelling config.")
    for path in (*folder.glob("*-tasks.json"), *folder.glob("*-config.xml")) if folder.is_dir() else ():
        check_replaceable(path, "a file for Label Studio", _is_ours)


def _is_ours(path: Location) -> bool:
    """Return True for tasks or a config that cbm wrote, and False for an export, which has people's work."""
    content = path.read_bytes()
    return HEADING.encode() in content and b'"annotations"' not in content


def write_project(
    folder: Location, name: str, dataset: Dataset, controls: Sequence[Control], tasks: Sequence[ReviewTask]
) -> str:
    """Write NAME-tasks.json and NAME-config.xml, and return a sentence that says how to use them.

    Args:
        folder: Where to write them.
        name: What the tasks are about, such as "labels".
        dataset: The data that has the images.
        controls: What a person fills in.
        tasks: The images, in the order in which to look at them.
    """
    by_name = {f"answer_{number}": control for number, control in enumerate(controls, start=1)}
    has_images = not dataset.schema.embedding
    documents = []
    for task in tasks:
        data = {HEADING: task.heading, **task.data, COLUMN_NAMES: {key: c.column for key, c in by_name.items()}}
        if has_images:
            data[PICTURE] = data_url(read_packed_image(dataset.samples(task.split), task.sample), LONGEST_SIDE)
        if task.choices:
            data[CHOICES] = [{"value": choice} for choice in task.choices]
        result = [
            _suggestion(key, control, task.suggestions[control.column])
            for key, control in by_name.items()
            if control.column in task.suggestions
        ]
        documents.append({"data": data, "predictions": [{"model_version": MODEL_VERSION, "result": result}]})
    tasks_path, config_path = folder / f"{name}-tasks.json", folder / f"{name}-config.xml"
    write_text(tasks_path, json.dumps(documents, indent=1, ensure_ascii=False))
    write_text(config_path, _labelling_config(by_name, has_images))
    return f"For Label Studio, {tasks_path} has {len(tasks):,} tasks, and {config_path} their labelling config."


def _suggestion(name: str, control: Control, value: str | float) -> dict[str, Any]:
    """Return the entry of a prediction's result that fills in the control with this `name`."""
    kind, filled = ("number", value) if control.choices is None else ("choices", [value])
    return {"from_name": name, "to_name": SHOWN, "type": kind, "value": {kind: filled}}


def _labelling_config(controls: Mapping[str, Control], has_images: bool) -> str:
    """Return the XML of the labelling config, with `controls` by their names."""
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Header", value=f"${HEADING}")
    if has_images:
        ElementTree.SubElement(view, "Image", name=SHOWN, value=f"${PICTURE}", zoom="true", maxWidth="600px")
    else:
        ElementTree.SubElement(view, "Text", name=SHOWN, value="$image")
    for name, control in controls.items():
        # Label Studio takes a dollar sign for the start of a variable, so a title gets a wide one.
        ElementTree.SubElement(view, "Header", value=control.title.replace("$", "＄"), size="5")
        if control.choices is None:
            ElementTree.SubElement(view, "Number", name=name, toName=SHOWN, step="any")
            continue
        tag = ElementTree.SubElement(view, "Choices", name=name, toName=SHOWN, choice="single", showInline="true")
        if not control.choices:
            tag.set("value", f"${CHOICES}")
        for choice in control.choices:
            ElementTree.SubElement(tag, "Choice", value=choice)
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"
