"""What the rows of an audit or a review mean for a data set, and whether they fit it."""

from collections.abc import Mapping, Sequence

import pandas as pd

from cbm_core.errors import UserError, some
from cbm_jobs.label_noise.cleaned_layers import EditedSplit
from cbm_jobs.label_noise.output_files import REVIEWED
from cbm_jobs.label_noise.returned_tables import ReturnedTable
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables import cells

KEEP, ACCEPT, DROP = "keep", "accept", "drop"
DROPPED = "\0"  # the verdict `drop`, which no class can be named
Splits = Mapping[str, EditedSplit]


class RowReader:
    def __init__(self, dataset: Dataset, splits: Splits) -> None:
        self.dataset, self.splits = dataset, splits

    def review(self, table: ReturnedTable) -> pd.DataFrame:
        """The rows that have a verdict: image, concept, and as `verdict` the right value or DROPPED.

        The other rows are removed from `table`.
        """
        rows = self.identified(table, are_values_needed=False)
        self.check_values(table, rows)
        table.keep(is_filled := table.text(REVIEWED) != "")
        table.check()
        rows, typed = rows[is_filled], table.text(REVIEWED)
        if rows.empty:
            return rows.assign(verdict=None)
        rows = rows.assign(verdict=self.verdicts(table, rows, typed))
        is_split = rows.groupby(["image", "concept"], dropna=False)["verdict"].transform("nunique") > 1
        cells.report(typed, is_split, "One image has different verdicts", "Leave one.", table.problems)
        table.check()
        return rows

    def identified(self, table: ReturnedTable, are_values_needed: bool = True) -> pd.DataFrame:
        """Each row's image, concept (None for the label) and, if the table has it, the value that was given."""
        rows = pd.DataFrame({"image": table.images()})
        rows["concept"] = table.concepts() if table.has("concept") else None
        column = "value" if table.has("concept") else "label"
        if are_values_needed and not table.has(column):
            table.problems.add(f"There is no column {column!r}.")
        table.check()
        return rows.assign(given=self.values(table, column, rows)) if table.has(column) else rows

    def values(self, table: ReturnedTable, column: str, rows: pd.DataFrame) -> pd.Series:
        if self.dataset.schema.label.is_real and not table.has("concept"):
            return table.numbers(column)
        return table.values(table.text(column), rows["concept"] if table.has("concept") else None)

    def check_values(self, table: ReturnedTable, rows: pd.DataFrame) -> None:
        """A value that the data does not have for that image was typed over, and would otherwise be lost."""
        if "given" not in rows or table.problems:
            return
        is_known = pd.Series(False, rows.index)
        for concept, own in rows.groupby("concept", dropna=False):
            for split in self.splits.values():
                stored = split.rows["image"], comparable(split.original(concept_or_none(concept)))
                is_known[own.index] |= pd.MultiIndex.from_arrays([own["image"], comparable(own["given"])]).isin(
                    pd.MultiIndex.from_arrays(stored)
                )
        column = table.text("value" if table.has("concept") else "label")
        rounded = " Or has a spreadsheet rounded it?" * (self.dataset.schema.label.is_real and not table.has("concept"))
        remedy = f"A correction goes in the column {REVIEWED}. {table.other_data}{rounded}"
        cells.report(
            column, ~is_known, f"{column.name} is not what the data has for that image", remedy, table.problems
        )

    def verdicts(self, table: ReturnedTable, rows: pd.DataFrame, typed: pd.Series) -> pd.Series:
        words = {KEEP: "given", ACCEPT: "suggested", DROP: None}
        if self.dataset.schema.label.is_real and not table.has("concept"):
            spelt = typed.astype(object).str.casefold()
            verdicts = table.numbers(REVIEWED, but=spelt.isin(words)).astype(object).fillna(spelt)
            is_word = verdicts.isin(words)
        else:
            verdicts = table.values(typed, rows["concept"] if table.has("concept") else None, list(words))
            is_word = verdicts.isin(words) & ~self._is_a_name(verdicts, rows)
        for word, column in words.items():
            if not (is_it := is_word & (verdicts == word)).any():
                continue
            if column is None:
                verdicts[is_it] = DROPPED
            elif column in rows or table.has(column):
                verdicts[is_it] = (rows[column] if column in rows else self.values(table, column, rows))[is_it]
            else:
                cells.report(
                    typed, is_it, f"The column that {word} refers to is gone", "Type the value.", table.problems
                )
        return verdicts

    def _is_a_name(self, verdicts: pd.Series, rows: pd.DataFrame) -> pd.Series:
        schema = self.dataset.schema
        names: dict[str | None, Sequence[str]] = {own.name: own.categories for own in schema.concepts}
        names[None] = schema.label.classes
        return pd.Series(
            [own in names[concept] for own, concept in zip(verdicts, rows["concept"], strict=True)], rows.index, bool
        )


def check_reviews_agree(verdicts: pd.DataFrame) -> None:
    """Refuse verdicts from several tables that differ about one image."""
    is_split = verdicts.groupby(["image", "concept"], dropna=False)["verdict"].transform("nunique") > 1
    if images := list(verdicts["image"][is_split].unique()):
        raise UserError(f"The reviews give different verdicts for {some(images)}. Leave one for each image.")


def concept_or_none(concept: object) -> str | None:
    return concept if isinstance(concept, str) else None


def comparable(values: pd.Series) -> pd.Series:
    """A spreadsheet rounds real numbers."""
    return values.map(lambda own: f"{own:.6g}" if isinstance(own, float) else own)
