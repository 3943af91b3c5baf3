"""Turns an audit, a consensus or a review into changes to a data set's rows."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice
from cbm_jobs.noise.table_files import REVIEWED
from cbm_shards.format.dataset import Dataset
from cbm_shards.packing.cleaned_layers import EditedSplit
from cbm_shards.tables import cells
from cbm_shards.tables.audit_tables import ReturnedTable, TableFile

KEEP, ACCEPT, DROP = "keep", "accept", "drop"
_DROPPED = "\0"  # which no class is named
LEAST_WEIGHT = 1e-3
Splits = Mapping[str, EditedSplit]
EDITED = f"A correction goes in the column {REVIEWED}. If none was typed here, the table is of other data."


class Decisions:
    """Only the `changeable` splits are changed. `reviewed` holds what a person has settled, by concept and image."""

    def __init__(self, dataset: Dataset, splits: Splits, changeable: set[str], emit: Emit) -> None:
        self.dataset, self.splits, self.changeable, self.emit = dataset, splits, changeable, emit
        self.reviewed: set[tuple[str | None, str]] = set()
        self.doubts: list[pd.DataFrame] = []  # image, suggested and confidence, for the labels

    def review(self, file: TableFile) -> None:
        table = ReturnedTable(file, [REVIEWED], self.dataset, self.emit)
        rows = self._identified(table, are_values_needed=False)
        self._check_values(table, rows)
        table.keep(is_filled := table.text(REVIEWED) != "")
        if not is_filled.any():
            table.problems.add(
                f"The column {REVIEWED} is blank. Fill it with {KEEP}, {ACCEPT}, {DROP} or the right value."
            )
        table.check()
        rows, typed = rows[is_filled], table.text(REVIEWED)
        rows = rows.assign(verdict=self._verdicts(table, rows, typed))
        is_split = rows.groupby(["image", "concept"], dropna=False)["verdict"].transform("nunique") > 1
        cells.report(typed, is_split, "One image has different verdicts", "Leave one.", table.problems)
        table.check()
        self.reviewed |= set(zip(rows["concept"], rows["image"], strict=True))
        for split, concept, own in self._by_place(rows.drop_duplicates(["image", "concept"]), file, "verdicts"):
            verdicts = split.rows["image"].map(own.set_index("image")["verdict"]).dropna()
            is_dropped = verdicts == _DROPPED
            split.set(concept, verdicts[~is_dropped], "reviewed")
            self._drop(split, concept, verdicts.index[is_dropped], "reviewed")
            if concept is None:
                split.weigh(pd.Series(1.0, verdicts.index), "reviewed")

    def take_consensus(self, file: TableFile) -> None:
        table = ReturnedTable(file, ["label", "confidence"], self.dataset, self.emit)
        if table.has("suggested"):
            raise UserError(f"{file.path} is an audit. Pass it as --audit.")
        rows = self._identified(table).assign(confidence=table.shares("confidence"))
        cells.report(
            table.text("image"),
            rows["image"].duplicated() & rows["image"].notna(),
            "An image comes again",
            "",
            table.problems,
        )
        table.check()
        for split, _, own in self._by_place(self._unreviewed(rows), file, "labels"):
            split.set(None, split.rows["image"].map(own.set_index("image")["given"]).dropna(), "consensus")
            self.doubts.append(own.rename(columns={"given": "suggested"}))

    def act_on_audit(self, file: TableFile, action: str, threshold: float) -> None:
        table, is_real = (
            ReturnedTable(file, ["suggested", "score"], self.dataset, self.emit),
            self.dataset.schema.label.is_real,
        )
        is_real &= not table.has("concept")
        if action == "reweight" and (is_real or table.has("concept")):
            raise UserError(f"Only class labels can be reweighted. For {file.path}, use --suspects drop or relabel.")
        if table.has(REVIEWED) and (table.text(REVIEWED) != "").any() and not self.reviewed:
            table.problems.add("It holds a review, which would be ignored. Pass it as --reviewed too.")
        rows = self._identified(table)
        self._check_values(table, rows)
        rows["score"] = table.numbers("score") if is_real else table.shares("score")
        rows["suggested"] = self._values(table, "suggested", rows)
        rows["confidence"] = table.shares("confidence") if table.has("confidence") and not is_real else float("nan")
        table.check()
        reason = f"score above {threshold:g}"
        for split, concept, own in self._by_place(self._unreviewed(rows), file, "rows"):
            self.doubts += [own] if concept is None else []
            # An image's rows with one value are right or wrong together.
            own = own.sort_values("score").drop_duplicates(["image", "given"], keep="last")
            stored = split.rows[["image"]].assign(given=_comparable(split.original(concept))).reset_index()
            found = stored.merge(own.assign(given=_comparable(own["given"])), on=["image", "given"]).set_index("index")
            suspects = found[found["score"] > threshold]
            if action == "reweight":
                split.weigh((1 - found["score"]).clip(lower=LEAST_WEIGHT), "one minus the score")
            elif action == "relabel":
                split.set(concept, suspects["suggested"], reason)
            else:
                self._drop(split, concept, suspects.index, reason)

    def _identified(self, table: ReturnedTable, are_values_needed: bool = True) -> pd.DataFrame:
        """Each row's image, concept (None for the label) and, if the table has it, the value that was given."""
        rows = pd.DataFrame({"image": table.images()})
        rows["concept"] = table.concepts() if table.has("concept") else None
        column = "value" if table.has("concept") else "label"
        if are_values_needed and not table.has(column):
            table.problems.add(f"There is no column {column!r}.")
        table.check()
        return rows.assign(given=self._values(table, column, rows)) if table.has(column) else rows

    def _values(self, table: ReturnedTable, column: str, rows: pd.DataFrame) -> pd.Series:
        if self.dataset.schema.label.is_real and not table.has("concept"):
            return table.numbers(column)
        return table.values(table.text(column), rows["concept"] if table.has("concept") else None)

    def _check_values(self, table: ReturnedTable, rows: pd.DataFrame) -> None:
        """A value that the data does not have for that image was typed over, and would otherwise be lost."""
        if "given" not in rows or table.problems:
            return
        is_known = pd.Series(False, rows.index)
        for concept, own in rows.groupby("concept", dropna=False):
            for split in self.splits.values():
                stored = split.rows["image"], _comparable(split.original(_named(concept)))
                is_known[own.index] |= pd.MultiIndex.from_arrays([own["image"], _comparable(own["given"])]).isin(
                    pd.MultiIndex.from_arrays(stored)
                )
        column = table.text("value" if table.has("concept") else "label")
        cells.report(
            column, ~is_known, f"{column.name} is not what the data has for that image", EDITED, table.problems
        )

    def _verdicts(self, table: ReturnedTable, rows: pd.DataFrame, typed: pd.Series) -> pd.Series:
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
                verdicts[is_it] = _DROPPED
            elif column in rows or table.has(column):
                verdicts[is_it] = (rows[column] if column in rows else self._values(table, column, rows))[is_it]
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

    def _unreviewed(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows[[own not in self.reviewed for own in zip(rows["concept"], rows["image"], strict=True)]]

    def _by_place(
        self, rows: pd.DataFrame, file: TableFile, noun: str
    ) -> Iterator[tuple[EditedSplit, str | None, pd.DataFrame]]:
        for name, split in self.splits.items():
            own = rows[rows["image"].isin(split.rows["image"])]
            if len(own) and name not in self.changeable:
                text = f"{file.path} has {len(own):,} {noun} of {name}, which is left as it is."
                self.emit(Notice(f"{text} --split {name} would change it.", warning=True))
                continue
            for concept, part in own.groupby("concept", dropna=False, sort=False):
                yield split, _named(concept), part

    @staticmethod
    def _drop(split: EditedSplit, concept: str | None, rows: pd.Index, reason: str) -> None:
        if concept is None:
            split.drop(rows, reason)
        else:
            split.set(concept, pd.Series([None] * len(rows), rows, object), reason)


def _named(concept: object) -> str | None:
    return concept if isinstance(concept, str) else None


def _comparable(values: pd.Series) -> pd.Series:
    """A spreadsheet rounds real numbers."""
    return values.map(lambda own: f"{own:.6g}" if isinstance(own, float) else own)
