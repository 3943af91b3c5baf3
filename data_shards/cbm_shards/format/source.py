"""`Source`, which an importer gives to `pack`, the names of its columns, and the fitting of a schema to its rows."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cbm_core.errors import UserError
from cbm_core.schema import GROUP_SEPARATOR, Concept, ConceptKind, Embedding, Label, Privileged, PrivilegedKind, Schema
from cbm_shards.format.manifest import UNLABELLED, Clicks

WEIGHT = "weight"  # the column of a cleaned layer that scales each row's label loss
QUANTILE_BINS = 10
MOST_CATEGORIES = 10_000  # of a concept. Each takes a unit of the bottleneck, for every row
IDENTIFIER = re.compile(
    r"(^|[\W_])(ids?|idx|(annotator|rater|worker|labell?er|reader|user|site|model)\W?_?(id|index|no|number)?)$",
    re.IGNORECASE,
)
ANNOTATOR_COLUMN_NAME = re.compile(
    r"((.*[\W_])?(annotator|rater|worker|labell?er|reader|grader|observer|radiologist|pathologist)|user|model)"
    r"[\W_]?(id|name|index|no|number)?|rad[\W_]?id",
    re.IGNORECASE,
)


def is_identifier(name: str) -> bool:
    """Return True if the column name `name` suggests ids, as "patient_id", "workerId" and "site" do."""
    return bool(IDENTIFIER.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)))


def concept_column(name: str) -> str:
    """Return the name of the stored column for the concept `name`."""
    return f"concept/{name}"


def finding_column(name: str) -> str:
    """Return the name of the stored column for the finding `name`. Data with findings has no column `label`."""
    return f"finding/{name}"


def value_column(label: Label, name: str) -> str:
    """Return the name of the stored column for `name`, which is one of the findings of `label`, or else a concept."""
    return finding_column(name) if name in label.findings else concept_column(name)


def privileged_column(name: str) -> str:
    """Return the name of the stored column for the privileged feature `name`."""
    return f"privileged/{name}"


def metadata_column(name: str) -> str:
    """Return the name of the stored column for the metadata `name`, which is text that no model sees."""
    return f"metadata/{name}"


def visibility_column(name: str) -> str:
    """Return the name of the stored column that says whether the concept `name` is visible in the image."""
    return f"visible/{name}"


class NamedVectors(NamedTuple):
    """The embeddings that stand in for images, with one vector for each name."""

    names: pd.Index
    values: NDArray[np.float32]  # (names, embedding.width)
    embedding: Embedding

    def of(self, names: Sequence[str]) -> NDArray[np.float32]:
        """Return the vectors with these `names`."""
        return np.asarray(self.values[self.names.get_indexer(names)])


@dataclass(frozen=True)
class Source:
    """A data set that an importer has read, and that is ready to be packed.

    `rows` has the columns image, split and label, and those of the schema. Text is categorical, and missing is NaN.
    With findings, `label` only says how the splits were stratified, and is not stored.
    """

    rows: pd.DataFrame
    schema: Schema
    read_image: Callable[[str], bytes]  # from an image's name to its file's bytes
    total_bytes: int  # of all the image files
    notes: tuple[str, ...] = ()  # what the importer left out or filled in, for the user to read
    skipped: Mapping[str, str] = field(default_factory=dict)  # the images that were left out, and why
    remarks: tuple[str, ...] = ()  # how the input was read, where that is no cause for a warning
    groups: pd.Series | None = None  # each row's group, such as a patient. Without it, each image is a group by itself
    clicks: Mapping[str, Clicks] = field(default_factory=dict)  # by the name of a training image
    vectors: NamedVectors | None = None  # with these, `read_image` is not used


def fit_schema(
    rows: pd.DataFrame,
    label_name: str,
    concepts: Mapping[str, ConceptKind],
    privileged: Mapping[str, PrivilegedKind],
    test_only: bool = False,
    label: Label | None = None,
) -> Schema:
    """Build the schema of a table: its classes, categories, means, standard deviations and bins.

    The names of classes and of concepts' categories come from all rows. Statistics come only from training rows.

    Args:
        rows: The annotation rows, as in `Source`.
        label_name: The label's name, as the user knows it.
        concepts: The kind of each concept, by name.
        privileged: The kind of each privileged column, by name.
        test_only: The data has only a test split, which then stands in for the train split.
        label: The label, if it is already known, as grades and findings are.

    Raises:
        UserError: There are no training rows, there is only one class, or a column cannot be encoded.
    """
    is_train = rows["split"] == ("test" if test_only else "train")  # a test set is scored by its model's statistics
    if not is_train.any():
        counts = ", ".join(f"{count:,} {name}" for name, count in rows["split"].value_counts().items() if count)
        raise UserError(f"The train split is empty: the rows are {counts}. For a test set alone, use --test-only.")
    if label is None and isinstance(rows["label"].dtype, pd.CategoricalDtype):
        label = Label(name=label_name, classes=_distinct_names(rows["label"]))
    elif label is None:
        mean, std = _mean_and_std(rows["label"][is_train])
        label = Label(name=label_name, mean=mean, std=std)
    if len(label.classes) == 1 and not test_only:
        raise UserError(f"{label_name} has the one class {label.classes[0]!r}. At least two are needed.")
    trains_concepts = is_train | (rows["split"] == UNLABELLED)
    return Schema(
        label=label,
        concepts=tuple(
            _fit_concept(name, kind, rows[concept_column(name)], trains_concepts) for name, kind in concepts.items()
        ),
        privileged=tuple(
            fit_privileged(name, kind, rows[privileged_column(name)][is_train]) for name, kind in privileged.items()
        ),
    )


def _fit_concept(name: str, kind: ConceptKind, values: pd.Series, is_train: pd.Series) -> Concept:
    """Describe one concept: its group, and its categories or its mean and standard deviation."""
    if values.isna().all() and kind == "categorical":
        raise UserError(f"The categorical concept {name} has no value in any row.")
    mean, std = _mean_and_std(values[is_train]) if kind == "real" else (0.0, 1.0)
    categories = _distinct_names(values) if kind == "categorical" else ()
    if len(categories) > MOST_CATEGORIES:
        raise UserError(
            f"The concept {name} has {len(categories):,} different values, and the limit is {MOST_CATEGORIES:,}. "
            "If it is free text or an id, give --concepts a glob or names that leave it out."
        )
    group = name.partition(GROUP_SEPARATOR)[0]
    return Concept(name=name, kind=kind, group=group, categories=categories, mean=mean, std=std)


def fit_privileged(name: str, kind: PrivilegedKind, train: pd.Series) -> Privileged:
    """Describe the privileged column `name` of that `kind`, from its values in the `train` split.

    A categorical column gets its categories. A numeric one gets the edges of up to ten quantile bins.
    """
    known = train.dropna()
    if known.empty:
        raise UserError(f"The privileged column {name} has no value in the train split.")
    if kind == "categorical":
        return Privileged(name=name, kind=kind, categories=_distinct_names(known))
    # A bin includes its upper edge. Tied quantiles merge, and no bin is empty in training.
    quantiles = np.quantile(known, np.arange(1, QUANTILE_BINS) / QUANTILE_BINS, method="inverted_cdf")
    below_top = known[known < known.max()]
    edges = np.unique(np.minimum(quantiles, below_top.max())).tolist() if len(below_top) else []
    return Privileged(name=name, kind=kind, edges=tuple(edges))


def _mean_and_std(values: pd.Series) -> tuple[float, float]:
    """Return the mean and standard deviation of the known `values`. The deviation is 1 if they do not vary."""
    known = np.sort(values.dropna().to_numpy())  # sorted, so that the rows' order does not round differently
    if not len(known):
        return 0.0, 1.0
    return float(known.mean()), float(known.std()) if known[0] < known[-1] else 1.0


def _distinct_names(values: pd.Series) -> tuple[str, ...]:
    return tuple(natural_sorted(values.dropna().unique()))


def natural_sorted(names: Iterable[str]) -> list[str]:
    """Sort `names` with numbers in numeric order, "2" before "10", so that classes named by an index keep it."""
    return sorted(names, key=lambda name: (re.sub(r"[0-9]+", lambda run: run[0].zfill(20), name), name))
