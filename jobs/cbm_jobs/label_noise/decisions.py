"""Turns an audit, a consensus or a review into changes to a data set's rows."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice
from cbm_jobs.label_noise.cleaned_layers import EditedSplit
from cbm_jobs.label_noise.output_files import REVIEWED
from cbm_jobs.label_noise.returned_rows import (
    ACCEPT,
    DROP,
    DROPPED,
    KEEP,
    RowReader,
    Splits,
    check_reviews_agree,
    comparable,
    concept_or_none,
)
from cbm_jobs.label_noise.returned_tables import ReturnedTable, TableFile
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables import cells

LEAST_WEIGHT = 1e-3
DEVIATIONS = 3.0  # the threshold for a real label


class Decisions:
    """Only the `changeable` splits are changed. `reviewed` holds this cleaning's verdicts, by concept and image."""

    def __init__(self, dataset: Dataset, splits: Splits, changeable: set[str], emit: Emit) -> None:
        self.dataset, self.splits, self.changeable, self.emit = dataset, splits, changeable, emit
        self.reader = RowReader(dataset, splits)
        self.reviewed: set[tuple[str | None, str]] = set()
        self._reviews: list[pd.DataFrame] = []
        self.doubts: list[pd.DataFrame] = []  # image, suggested and confidence, for the labels

    def review(self, file: TableFile) -> None:
        table = ReturnedTable(file, [REVIEWED], self.dataset, self.emit)
        rows = self.reader.review(table)
        if rows.empty:
            remedy = f"Fill it with {KEEP}, {ACCEPT}, {DROP} or the right value."
            raise UserError(f"Cannot apply {file.path}. The column {REVIEWED} is blank. {remedy}")
        self._reviews.append(rows)
        check_reviews_agree(pd.concat(self._reviews, ignore_index=True))
        self.reviewed |= set(zip(rows["concept"], rows["image"], strict=True))
        for split, concept, own in self._by_place(rows.drop_duplicates(["image", "concept"]), file, "verdicts"):
            verdicts = split.rows["image"].map(own.set_index("image")["verdict"]).dropna()
            is_dropped = verdicts == DROPPED
            split.mark_reviewed(concept, verdicts.index)
            split.set(concept, verdicts[~is_dropped], "reviewed")
            self._drop(split, concept, verdicts.index[is_dropped], "reviewed")
            if concept is None:
                split.weigh(pd.Series(1.0, verdicts.index), "reviewed")
                if shared := split.rows["image"][verdicts.index[is_dropped]].duplicated().sum():
                    text = f"`{DROP}` leaves out the whole image, so {shared:,} more of its labels go with it."
                    self.emit(Notice(f"{text} To correct a label, give the right class.", warning=True))

    def take_consensus(self, file: TableFile) -> None:
        table = ReturnedTable(file, ["label", "confidence"], self.dataset, self.emit)
        if table.has("suggested"):
            raise UserError(f"{file.path} is an audit. Pass it as --audit.")
        rows = self.reader.identified(table).assign(confidence=table.shares("confidence"))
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

    def act_on_audit(self, file: TableFile, action: str | None, threshold: float | None) -> None:
        """By default, class labels are reweighted, and other suspects are dropped."""
        table, is_real = (
            ReturnedTable(file, ["suggested", "score"], self.dataset, self.emit),
            self.dataset.schema.label.is_real,
        )
        is_real &= not table.has("concept")
        action = action or ("drop" if is_real or table.has("concept") else "reweight")
        threshold = (DEVIATIONS if is_real else 0.5) if threshold is None else threshold
        if action == "reweight" and self.changeable != {"train"}:
            raise UserError("Only train can be reweighted, since scores on val and test count every row alike.")
        if action == "reweight" and (is_real or table.has("concept")):
            raise UserError(f"Only class labels can be reweighted. For {file.path}, use --suspects drop or relabel.")
        rows = self.reader.identified(table)
        self.reader.check_values(table, rows)
        if table.has(REVIEWED):
            is_applied = np.array([key in self.reviewed for key in zip(rows["concept"], rows["image"], strict=True)])
            is_lost = (table.text(REVIEWED) != "") & ~is_applied.astype(bool)
            fault = "It holds a review, which would be ignored"
            cells.report(table.text(REVIEWED), is_lost, fault, "Pass it as --reviewed too.", table.problems)
        rows["score"] = table.numbers("score") if is_real else table.shares("score")
        rows["suggested"] = self.reader.values(table, "suggested", rows)
        rows["confidence"] = table.shares("confidence") if table.has("confidence") and not is_real else float("nan")
        table.check()
        reason = f"score above {threshold:g}"
        for split, concept, own in self._by_place(self._unreviewed(rows), file, "rows"):
            self.doubts += [own] if concept is None else []
            # An image's rows with one value are right or wrong together.
            own = own.sort_values("score").drop_duplicates(["image", "given"], keep="last")
            stored = split.rows[["image"]].assign(given=comparable(split.original(concept))).reset_index()
            found = stored.merge(own.assign(given=comparable(own["given"])), on=["image", "given"]).set_index("index")
            suspects = found[found["score"] > threshold]
            if action == "reweight":
                if lacking := (~split.rows["image"].isin(rows["image"])).sum():
                    text = f"{file.path} lacks {lacking:,} of the {len(split.rows):,} labels of train."
                    self.emit(Notice(f"{text} Their weights stay as they are.", warning=True))
                split.weigh((1 - found["score"]).clip(lower=LEAST_WEIGHT), "one minus the score")
            elif action == "relabel":
                split.set(concept, suspects["suggested"], reason)
            else:
                self._drop(split, concept, suspects.index, reason)

    def _unreviewed(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Without what a person has settled, in this cleaning or in an earlier one."""
        is_settled = pd.Series(False, rows.index)
        for concept, images in rows.groupby("concept", dropna=False)["image"]:
            for split in self.splits.values():
                is_settled[images.index] |= images.isin(
                    split.rows["image"][split.is_reviewed(concept_or_none(concept))]
                )
        return rows[~is_settled]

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
                yield split, concept_or_none(concept), part

    @staticmethod
    def _drop(split: EditedSplit, concept: str | None, rows: pd.Index, reason: str) -> None:
        if concept is None:
            split.drop(rows, reason)
        else:
            split.set(concept, pd.Series([None] * len(rows), rows, object), reason)
