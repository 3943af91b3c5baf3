"""What a data set's columns mean. The schema is stored with the data and with every model."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from cbm_core.errors import UserError, short_list

ConceptKind = Literal["binary", "categorical", "real"]
PrivilegedKind = Literal["categorical", "numeric"]
# How an image file becomes pixels. A model reads new images as its data set's were read when they were packed.
#   viewed:  as a viewer shows it, and without a TIFF's fourth band if that is a measurement
#   blended: the same, but any band that is tagged as alpha counts as transparency
#   raw:     transparency and a TIFF's tags are ignored
ImageReading = Literal["viewed", "blended", "raw"]
GROUP_SEPARATOR = "::"  # in a concept's name, what comes before this names its group
SHARED_HINT = "`cbm evaluate --shared` scores what the two have in common."


class Record(BaseModel):
    """Base class of configs and stored documents: an immutable model that refuses unknown keys, NaN and inf."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Label(Record):
    """The label: one of `classes`, a yes or no for each of `findings`, or a real number if there are neither."""

    name: str
    classes: tuple[str, ...] = ()
    mean: float = 0.0  # of a real label in the train split, as is `std`
    std: float = 1.0
    # Whether the classes are grades, which are in order from the lowest to the highest.
    is_ordinal: bool = Field(default=False, exclude_if=lambda is_ordinal: not is_ordinal)
    findings: tuple[str, ...] = Field(default=(), exclude_if=lambda names: not names)

    @property
    def is_real(self) -> bool:
        """Whether the label is a real number, so that the task is regression."""
        return not self.names

    @property
    def names(self) -> tuple[str, ...]:
        """The classes or the findings. A model gives a logit for each."""
        return self.classes or self.findings

    @property
    def width(self) -> int:
        """The number of a model's outputs for the label."""
        return len(self.names) or 1

    @property
    def kind_in_words(self) -> str:
        """What the label holds, for a message: "classes", "findings" or "real values"."""
        return "classes" if self.classes else "findings" if self.findings else "real values"

    @property
    def main_score(self) -> str:
        """The metric in which intervention curves and leakage are measured."""
        return "accuracy" if self.classes else "auc" if self.findings else "rmse"

    def require_classes(self, subject: str) -> None:
        """Raise a `UserError` unless the label has classes or grades. The message begins with `subject`."""
        if not self.classes:
            what = "is real" if self.is_real else "has several findings for an image"
            raise UserError(f"{subject} needs class labels, and {self.name} {what}.")


class Embedding(Record):
    """The vectors that a data set holds in place of images."""

    width: int
    columns: tuple[str, ...] = ()  # the table's column of each number, or its one column of vectors, if they had any
    id_column: str | None = None  # the table's column that named the rows


class Concept(Record):
    """A named property of an image, which is binary, one of `categories`, or a real number."""

    name: str
    kind: ConceptKind
    group: str  # the concepts of a group are asked about and corrected together
    categories: tuple[str, ...] = ()
    mean: float = 0.0  # of a real concept in the train split, as is `std`
    std: float = 1.0
    # The name of the model that labelled this concept, or None if the labels came with the data.
    labelled_by: str | None = Field(default=None, exclude_if=lambda name: name is None)
    # The name of the part at which the concept is seen, or None if the concept is about the whole object.
    part: str | None = Field(default=None, exclude_if=lambda name: name is None)

    @property
    def width(self) -> int:
        """The number of units that the concept takes in a bottleneck: one for each category, or else one."""
        return len(self.categories) or 1


class Privileged(Record):
    """A column of privileged information. It is encoded one-hot, over the train split's categories or quantile bins."""

    name: str
    kind: PrivilegedKind
    categories: tuple[str, ...] = ()
    edges: tuple[float, ...] = ()  # between the bins of a numeric column

    @property
    def width(self) -> int:
        """The length of the column's one-hot encoding."""
        return len(self.categories) if self.kind == "categorical" else len(self.edges) + 1


class Schema(Record):
    """A data set's label, concepts and privileged columns, and the parts that were clicked in its images."""

    label: Label
    concepts: tuple[Concept, ...] = ()
    privileged: tuple[Privileged, ...] = ()
    parts: tuple[str, ...] = Field(default=(), exclude_if=lambda names: not names)
    embedding: Embedding | None = Field(default=None, exclude_if=lambda embedding: embedding is None)

    def with_findings_as_concepts(self) -> "Schema":
        """Return this schema with a binary concept for each finding in place of its concepts, to audit them alike."""
        concepts = tuple(Concept(name=name, kind="binary", group=name) for name in self.label.findings)
        return self.model_copy(update={"concepts": concepts})

    def require_images(self, subject: str) -> None:
        """Raise a `UserError` if there are embeddings in place of images. The message begins with `subject`."""
        if self.embedding:
            raise UserError(f"{subject} needs images, and the data has only embeddings.")

    def concepts_matching(self, pattern: str) -> list[str]:
        """Return the names of the concepts that a user means by `pattern`: a concept's name, a group's, or a glob."""
        if named := [concept.name for concept in self.concepts if concept.name == pattern]:
            return named
        in_group = [concept.name for concept in self.concepts if concept.group == pattern]
        return in_group or [concept.name for concept in self.concepts if fnmatchcase(concept.name, pattern)]

    @property
    def model_labelled(self) -> list[str]:
        """The names of the concepts that a model labelled."""
        return [concept.name for concept in self.concepts if concept.labelled_by]

    @property
    def labelling_note(self) -> str | None:
        """A sentence that warns of model-labelled concepts, or None if there are none.

        Show it wherever such concepts, or scores against them, are shown.
        """
        if not (names := self.model_labelled):
            return None
        models = " and ".join(dict.fromkeys(filter(None, (concept.labelled_by for concept in self.concepts))))
        which = "The concepts" if len(names) == len(self.concepts) else f"The concepts {short_list(names, 3)}"
        return f"{which} are model-labelled, by {models}, so they need not mean what their names say."


def schema_for_scoring(model: Schema, data: Schema, with_concepts: bool, shared: bool = False) -> Schema:
    """Return the schema with which to read other data, so that a model can be scored on it.

    Classes and concepts are matched by name, and keep the model's encoding.

    Args:
        model: The schema that the model was trained with.
        data: The schema of the data to score.
        with_concepts: Whether concepts are scored too. If not, or if the data has none, the result has only the label.
        shared: Whether each side may have classes and concepts that the other lacks.

    Returns:
        The model's label and concepts, with no privileged columns.

    Raises:
        UserError: The two schemas do not match. The message lists the names that differ.
    """
    check_same_kinds(model, data)
    unknown = [name for name in data.label.names if name not in model.label.names]
    if unknown and (not shared or len(unknown) == len(data.label.findings)):
        kind = data.label.kind_in_words
        raise UserError(f"The data has {kind} that the model does not know: {short_list(unknown)}. {SHARED_HINT}")
    if not (with_concepts and data.concepts):
        return Schema(label=model.label, embedding=model.embedding)
    differences = _concept_differences(model, data, shared)
    if found := [f"{how}: {short_list(names)}" for how, names in differences.items() if names]:
        message = f"The data's concepts differ from the model's; {'; '.join(found)}."
        raise UserError(message if shared else f"{message} {SHARED_HINT}")
    return Schema(label=model.label, concepts=model.concepts, embedding=model.embedding)


def check_same_kinds(model: Schema, data: Schema) -> None:
    """Raise a `UserError` unless a `model` and some `data` have the same kind of label and the same kind of input."""
    if (ours := model.label.kind_in_words) != (theirs := data.label.kind_in_words):
        raise UserError(f"The model and the data differ in their label: one has {ours}, the other {theirs}.")
    ours, theirs = (
        f"embeddings of {side.embedding.width:,} numbers" if side.embedding else "images" for side in (model, data)
    )
    if ours != theirs:
        raise UserError(f"The model reads {ours}, and the data has {theirs}.")
    trained, given = (side.embedding.columns if side.embedding else () for side in (model, data))
    if len(trained) == len(given) > 1 and (
        differing := [(a, b) for a, b in zip(trained, given, strict=True) if a != b]
    ):
        first, other = differing[0]
        raise UserError(f"The model reads the column {first} where the data has {other}. Pack the same --features.")


def _concept_differences(model: Schema, data: Schema, shared: bool) -> dict[str, list[str]]:
    """Return the names of the concepts that keep the model from being scored on the data, by how they differ."""
    in_model = {concept.name: concept for concept in model.concepts}
    in_data = {concept.name: concept for concept in data.concepts}
    pairs = [(concept, in_data[name]) for name, concept in in_model.items() if name in in_data]
    if shared:
        return {"of another kind": [trained.name for trained, given in pairs if trained.kind != given.kind]}
    return {
        "only in the model": [name for name in in_model if name not in in_data],
        "only in the data": [name for name in in_data if name not in in_model],
        "of another kind, or with new categories": [
            trained.name
            for trained, given in pairs
            if trained.kind != given.kind or set(given.categories) - set(trained.categories)
        ],
    }


def unit_names(concepts: Sequence[Concept]) -> list[str]:
    """Return a unique name for each unit of the bottleneck of `concepts`.

    A binary or real concept's unit has the concept's name. A category's unit is named `concept=category`, with more `=`
    signs if that name is taken.
    """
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
