"""Turns a review, a consensus or an audit into edits of a data set's rows."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from cbm_core.errors import UserError, suggest
from cbm_core.events import Emit, Notice
from cbm_jobs.label_noise.cleaned_layers import EditedSplit
from cbm_jobs.label_noise.concept_scores import LISTED_SCORE, count_concept_values
from cbm_jobs.label_noise.output_files import REVIEWED
from cbm_jobs.label_noise.returned_rows import (
    ACCEPT,
    DROP,
    DROP_VERDICT,
    KEEP,
    check_given_values,
    check_reviews_agree,
    concept_or_none,
    identify_rows,
    read_verdicts,
    rounded_for_matching,
)
from cbm_jobs.label_noise.returned_tables import ReturnedTable
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.table_files import TableFile

LEAST_WEIGHT = 1e-3
DEFAULT_THRESHOLD = 0.5
DEFAULT_THRESHOLD_OF_REAL_LABEL = 3.0  # in standard deviations


class Cleaner:
    """Applies the steps of one cleaning to a data set's splits. No step changes a row that a person has reviewed.

    Args:
        dataset: The data set that is cleaned.
        splits: All its splits, by name. The steps edit them in place.
        changeable: The names of the splits that may change.
        emit: Receives the warnings.
    """

    def __init__(self, dataset: Dataset, splits: Mapping[str, EditedSplit], changeable: set[str], emit: Emit) -> None:
        self.suggestions: list[pd.DataFrame] = []  # for the labels: image, suggested and confidence
        self._dataset = dataset
        self._splits = splits
        self._changeable = changeable
        self._emit = emit
        self._reviews: list[pd.DataFrame] = []  # those that this cleaning has applied

    def apply_review(self, file: TableFile) -> None:
        """Give each item the value that a person's verdict in `file` says, or drop it, and mark it as reviewed."""
        review = read_verdicts(ReturnedTable(file, [REVIEWED], self._dataset, self._emit), self._splits)
        if review.empty:
            remedy = f"Fill it with {KEEP}, {ACCEPT}, {DROP} or the right value."
            raise UserError(f"Cannot apply {file.name}. The column {REVIEWED} is blank. {remedy}")
        self._reviews.append(review)
        check_reviews_agree(pd.concat(self._reviews, ignore_index=True))
        items = review.drop_duplicates(["image", "concept"])
        for split, concept, rows in self._by_split_and_concept(items, file, "verdicts"):
            verdicts = split.rows_about(rows["image"]).map(rows.set_index("image")["verdict"]).dropna()
            is_dropped = verdicts == DROP_VERDICT
            split.mark_reviewed(concept, verdicts.index)
            split.set_values(concept, verdicts[~is_dropped], "reviewed")
            split.drop(concept, verdicts.index[is_dropped], "reviewed")
            if concept is None:
                split.set_weights(pd.Series(1.0, verdicts.index), "reviewed")
                if more := split.rows["image"][verdicts.index[is_dropped]].duplicated().sum():
                    text = f"`{DROP}` leaves out the whole image, so {more:,} more of its labels go with it."
                    self._emit(Notice(f"{text} To correct a label, give the right class.", warning=True))

    def drop_annotators(self, names: Sequence[str], column: str | None) -> None:
        """Drop the rows of the annotators with these `names`. `column` is the data's column of annotators."""
        if column is None:
            raise UserError(
                "--drop-annotator needs the annotators' column. "
                "Pack it with --privileged, and name it with --annotator."
            )
        splits = [split for name, split in self._splits.items() if name in self._changeable]
        known = {name for split in splits for name in split.rows["annotator"].dropna().unique()}
        if unknown := [name for name in names if name not in known]:
            where = " or ".join(split.name for split in splits)
            hint = suggest(unknown[0], sorted(known))
            raise UserError(f"--drop-annotator: {column} has no {unknown[0]!r} in {where}. {hint}")
        for split in splits:
            is_dropped = split.rows["annotator"].isin(names) & ~split.is_reviewed(None)
            split.drop(None, split.rows.index[is_dropped], "annotator")

    def apply_consensus(self, file: TableFile) -> None:
        """Give every row of an image the label that the consensus in `file` has for that image."""
        if self._dataset.schema.label.findings:
            self._dataset.schema.label.require_classes("--consensus")
        table = ReturnedTable(file, ["label", "confidence"], self._dataset, self._emit)
        if table.has("suggested"):
            raise UserError(f"{file.name} is an audit. Pass it as --audit.")
        labels = identify_rows(table).assign(confidence=table.probabilities("confidence"))
        is_repeated = labels["image"].duplicated() & labels["image"].notna()
        table.report(table.text("image"), is_repeated, "An image has more than one row")
        table.check()
        for split, _, rows in self._by_split_and_concept(self._without_reviewed(labels), file, "labels"):
            split.set_values(None, split.rows["image"].map(rows.set_index("image")["given"]).dropna(), "consensus")
            self.suggestions.append(rows.rename(columns={"given": "suggested"}))

    def apply_audit(self, file: TableFile, action: str | None, threshold: float | None) -> None:
        """Reweight, drop or relabel rows by their scores in an audit.

        Args:
            file: The audit's table of labels, or of concepts.
            action: reweight, drop or relabel. By default, class labels are reweighted, and other suspects are dropped.
            threshold: The score above which a row is dropped or relabelled. By default 0.5, or 3 for a real label.
        """
        table = ReturnedTable(file, ["suggested", "score"], self._dataset, self._emit)
        has_class_labels = not (table.has_real_labels or table.has("concept"))
        action = action or ("reweight" if has_class_labels else "drop")
        if threshold is None:
            threshold = DEFAULT_THRESHOLD_OF_REAL_LABEL if table.has_real_labels else DEFAULT_THRESHOLD
        if action == "reweight" and self._changeable != {"train"}:
            raise UserError("Only train can be reweighted, since scores on val and test count every row alike.")
        if action == "reweight" and not has_class_labels:
            raise UserError(f"Only class labels can be reweighted. For {file.name}, use --suspects drop or relabel.")
        audit = self._read_audit(table)
        is_below_listed = table.has("concept") and threshold < LISTED_SCORE
        listed_data = Dataset(self._dataset.folder, table.schema)
        if is_below_listed and len(audit) < count_concept_values(listed_data, sorted(self._changeable)):
            raise UserError(
                f"{file.name} does not list every concept value, so --threshold {threshold:g} would miss some. A large "
                f"audit lists those that score above {LISTED_SCORE:g}. Use a threshold of at least that."
            )
        reason = f"score above {threshold:g}"
        for split, concept, rows in self._by_split_and_concept(self._without_reviewed(audit), file, "rows"):
            if concept is None:
                self.suggestions.append(rows)
            scored = _match_stored_rows(rows, split, concept)
            suspects = scored[scored["score"] > threshold]
            if action == "reweight":
                if missing := (~split.rows["image"].isin(audit["image"])).sum():
                    text = f"{file.name} lacks {missing:,} of the {len(split.rows):,} labels of train."
                    self._emit(Notice(f"{text} Their weights stay as they are.", warning=True))
                split.set_weights((1 - scored["score"]).clip(lower=LEAST_WEIGHT), "one minus the score")
            elif action == "relabel":
                split.set_values(concept, suspects["suggested"], reason)
            else:
                split.drop(concept, suspects.index, reason)

    def _read_audit(self, table: ReturnedTable) -> pd.DataFrame:
        """Return an audit's rows, with the columns image, concept, given, score, suggested and confidence."""
        rows = identify_rows(table)
        check_given_values(table, rows, self._splits)
        if table.has(REVIEWED):
            applied = {item for review in self._reviews for item in _items(review)}
            is_applied = np.array([item in applied for item in _items(rows)], bool)
            verdicts = table.text(REVIEWED)
            fault = "It holds a review, which would be ignored"
            table.report(verdicts, (verdicts != "") & ~is_applied, fault, "Pass it as --reviewed too.")
        rows["score"] = table.numbers("score") if table.has_real_labels else table.probabilities("score")
        rows["suggested"] = table.values("suggested", rows["concept"])
        has_confidence = table.has("confidence") and not table.has_real_labels
        rows["confidence"] = table.probabilities("confidence") if has_confidence else float("nan")
        table.check()
        return rows

    def _without_reviewed(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Leave out the rows about items that have a person's verdict, from this cleaning or an earlier one."""
        is_reviewed = pd.Series(False, rows.index)
        for concept, images in rows.groupby("concept", dropna=False)["image"]:
            for split in self._splits.values():
                reviewed_images = split.rows["image"][split.is_reviewed(concept_or_none(concept))]
                is_reviewed[images.index] |= images.isin(reviewed_images)
        return rows[~is_reviewed]

    def _by_split_and_concept(
        self, rows: pd.DataFrame, file: TableFile, noun: str
    ) -> Iterator[tuple[EditedSplit, str | None, pd.DataFrame]]:
        """Yield each changeable split and each concept (None for the label) with its part of `rows`.

        Rows of other splits draw a warning, which names `file` and calls them by `noun`.
        """
        for name, split in self._splits.items():
            in_split = rows[rows["image"].isin(split.rows["image"])]
            if len(in_split) and name not in self._changeable:
                text = f"{file.name} has {len(in_split):,} {noun} of {name}, which is left as it is."
                self._emit(Notice(f"{text} --split {name} would change it.", warning=True))
                continue
            for concept, part in in_split.groupby("concept", dropna=False, sort=False):
                yield split, concept_or_none(concept), part


def _items(rows: pd.DataFrame) -> Iterator[tuple[str | None, str]]:
    """Yield each row's concept and image."""
    return zip(rows["concept"], rows["image"], strict=True)


def _match_stored_rows(audit: pd.DataFrame, split: EditedSplit, concept: str | None) -> pd.DataFrame:
    """Return the `audit`'s figures for each row of `split` that it covers, indexed by that row.

    An image's rows with the same value are right or wrong together, so they all get the highest of their scores.
    """
    audit = audit.sort_values("score").drop_duplicates(["image", "given"], keep="last")
    audit = audit.assign(given=rounded_for_matching(audit["given"]))
    stored = split.rows_about(audit["image"]).to_frame()
    stored["given"] = rounded_for_matching(split.original_values(concept, stored.index))
    return stored.reset_index().merge(audit, on=["image", "given"]).set_index("index")
