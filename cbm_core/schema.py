"""What a data set's columns mean. The schema travels with the data and with every model."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from cbm_core.errors import UserError, some

ConceptKind = Literal["binary", "categorical", "real"]
PrivilegedKind = Literal["categorical", "numeric"]
# How an image file becomes pixels. A model reads new images as its data set's were read when they were packed.
#   viewed:  as a viewer shows it, and without a TIFF's fourth band if that is a measurement
#   blended: the same, but any band that is tagged as alpha counts as transparency
#   raw:     transparency and a TIFF's tags are ignored
ImageReading = Literal["viewed", "blended", "raw"]
ONLY_SHARED = "`cbm evaluate --shared` scores what the two have in common."


class Record(BaseModel):
    """An immutable document that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Label(Record):
    """A class label or, with no classes, a real one with its training mean and spread."""

    name: str
    classes: tuple[str, ...] = ()
    mean: float = 0.0
    std: float = 1.0

    @property
    def is_real(self) -> bool:
        return not self.classes


class Concept(Record):
    name: str
    kind: ConceptKind
    group: str
    categories: tuple[str, ...] = ()
    mean: float = 0.0
    std: float = 1.0
    labelled_by: str | None = Field(default=None, exclude_if=lambda name: name is None)  # a model, in place of people

    @property
    def width(self) -> int:
        """How many units of the bottleneck it takes."""
        return len(self.categories) or 1


class Privileged(Record):
    """A column of privileged information, one-hot over its training categories or quantile bins."""

    name: str
    kind: PrivilegedKind
    categories: tuple[str, ...] = ()
    edges: tuple[float, ...] = ()

    @property
    def width(self) -> int:
        return len(self.categories) if self.kind == "categorical" else len(self.edges) + 1


class Schema(Record):
    label: Label
    concepts: tuple[Concept, ...] = ()
    privileged: tuple[Privileged, ...] = ()

    @property
    def model_labelled(self) -> list[str]:
        return [concept.name for concept in self.concepts if concept.labelled_by]

    @property
    def labelling_note(self) -> str | None:
        """For wherever model-labelled concepts, or scores against them, are shown."""
        if not (names := self.model_labelled):
            return None
        models = " and ".join(dict.fromkeys(filter(None, (concept.labelled_by for concept in self.concepts))))
        which = "The concepts" if len(names) == len(self.concepts) else f"The concepts {some(names, 3)}"
        return f"{which} are model-labelled, by {models}, so they need not mean what their names say."


def schema_for_scoring(model: Schema, data: Schema, with_concepts: bool, shared: bool = False) -> Schema:
    """The model's own encoding, applied to other data. Classes and concepts are matched by name.

    With `shared`, either side may have some that the other lacks.
    """
    if model.label.is_real != data.label.is_real:
        raise UserError("The model and the data differ in their label: one has classes, the other real values.")
    if not shared and (unknown := [name for name in data.label.classes if name not in model.label.classes]):
        raise UserError(f"The data has classes that the model does not know: {some(unknown)}. {ONLY_SHARED}")
    if not (with_concepts and data.concepts):
        return Schema(label=model.label)
    ours, theirs = ({concept.name: concept for concept in schema.concepts} for schema in (model, data))
    differences = {
        "only in the model": [name for name in ours if name not in theirs],
        "only in the data": [name for name in theirs if name not in ours],
        "of another kind, or with new categories": [
            name
            for name, own in ours.items()
            if (other := theirs.get(name)) and (other.kind != own.kind or {*other.categories} - {*own.categories})
        ],
    }
    if shared:
        differences = {
            "of another kind": [name for name in ours if name in theirs and ours[name].kind != theirs[name].kind]
        }
    if found := [f"{how}: {some(names)}" for how, names in differences.items() if names]:
        raise UserError(
            f"The data's concepts differ from the model's; {'; '.join(found)}." + f" {ONLY_SHARED}" * (not shared)
        )
    return Schema(label=model.label, concepts=model.concepts)


def unit_names(concepts: Sequence[Concept]) -> list[str]:
    """A name for each unit of the bottleneck. A category's is `concept=category`, with more `=` if that is taken."""
    names: list[str] = []
    taken = {concept.name for concept in concepts if not concept.categories}
    for concept in concepts:
        if not concept.categories:
            names.append(concept.name)
        for category in concept.categories:
            sign = "="
            while (name := f"{concept.name}{sign}{category}") in taken:
                sign += "="
            taken.add(name)
            names.append(name)
    return names
