"""Reads a table of what people say of images' concepts."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from cbm_core.answers.answer_model import Answers, Levels
from cbm_core.answers.concept_values import FAR_OUT
from cbm_core.errors import UserError, some, suggest
from cbm_core.events import Emit, Notice
from cbm_core.schema import Concept
from cbm_core.storage.spreadsheets import revived
from cbm_shards.format.source import GROUP_SEPARATOR, NAMES_AN_ANNOTATOR
from cbm_shards.problems import Problems
from cbm_shards.tables import cells, label_studio
from cbm_shards.tables.decimal_marks import with_points
from cbm_shards.tables.name_matching import match_names, plain_path
from cbm_shards.tables.rejected_rows import without_rejected
from cbm_shards.tables.table_files import TableFile, TextTable
from cbm_shards.tables.table_headers import folded

ROLES = {
    "image": re.compile(r"(image|img|photo|file|picture)[\W_]?(name|path|file|url|id)?|path", re.IGNORECASE),
    "annotator": NAMES_AN_ANNOTATOR,
    "certainty": re.compile(r"certainty|confidence", re.IGNORECASE),
}
NEARLY_ALIKE, MOST_COMPARED = 0.8, 100
FORM_PREFIX = re.compile(r"^(input|output|answer)[.:](?!:)", re.IGNORECASE)  # as crowd platforms name their columns
FEWEST_TO_TELL_UNITS = 3


AnswerFile = TableFile


@dataclass(frozen=True)
class AnswerTable:
    """A row for each image and annotator."""

    images: list[str]  # as the known images are named
    annotators: list[str] | None
    answers: Answers
    is_asked: torch.Tensor  # (rows, k), also where they could not tell

    @property
    def is_full(self) -> torch.Tensor:
        """For each row, whether it is of a person who was given all the questions, and not a few."""
        return 2 * self.is_asked.sum(1) >= self.is_asked.shape[1]

    def presumably_asked(self) -> torch.Tensor:
        """In a full row, a blank is a question that could not be answered. In another, it was not asked."""
        return self.is_asked | self.is_full[:, None]


def read_answers(
    file: AnswerFile, concepts: Sequence[Concept], images: Sequence[str], emit: Emit, are_files: bool = False
) -> AnswerTable:
    """The rows of other images than `images` are left out, with a warning."""
    table = _without_form_prefixes(file.read(["image", *(concept.name for concept in concepts)]), concepts)
    problems = Problems(file.name, table.notes, "read")
    all_rows = len(table.cells)
    table = without_rejected(table, [concept.name for concept in concepts], problems)
    table = _with_groups_spread(label_studio.with_plain_cells(table), concepts, problems)
    headers = _concept_headers(table, concepts, problems)
    roles = _roles(table, set(headers.values()), problems)
    table.require([*headers.values(), *roles.values()], problems)
    table = with_points(
        table,
        [headers[c.name] for c in concepts if c.name in headers and c.kind != "categorical"],
        file.decimal,
        problems,
    )
    codes = np.full((len(table.cells), len(concepts)), np.nan, np.float32)
    for position, concept in enumerate(concepts):
        if concept.name in headers:
            column = table.column(headers[concept.name])
            codes[:, position] = answers = _codes(column, concept, problems)
            cannot_tell = column.isin(list(filter(cells.says_cannot_tell, column.cat.categories)))
            codes[answers.isna() & cannot_tell, position] = np.inf
    _check_minus_ones(
        [table.column(headers[c.name]) for c in concepts if c.name in headers and c.kind == "binary"], problems
    )
    columns = {role: cells.rename_values(table.column(header), revived) for role, header in roles.items()}
    for column in columns.values():
        cells.check_cells(column, problems)
    names = cells.rename_values(columns["image"], plain_path)
    cells.report(names, names == "", f"{names.name} is blank", "", problems)
    matches = match_names(filter(None, names.unique()), images, problems, are_files)
    if "annotator" in columns:
        columns["annotator"] = cells.with_one_spelling(columns["annotator"], problems)
    if not problems and np.isnan(codes).all():
        problems.add("It holds no answer: every concept's cell is blank.")
    problems.raise_if_any()

    if rejected := all_rows - len(table.cells):
        emit(Notice(f"Rows of rejected work left out of {file.name}: {rejected:,}."))
    for note in table.notes:
        emit(Notice(note, warning=True))
    _tell_of_unread(
        file,
        [own for own in table.headers if own and own not in {*headers.values(), *roles.values()}],
        [c.name for c in concepts if c.name not in headers],
        emit,
    )
    if not matches:
        raise UserError(
            f"No image of {file.name} is among these. It has {names.iloc[0]!r}, and they are named like {images[0]!r}."
        )
    if unmatched := [name for name in names.unique() if name not in matches]:
        text = f"{len(unmatched):,} of the {names.nunique():,} images in {file.name} are not among these"
        emit(Notice(f"{text}, and their answers are left out: {some(unmatched, 3)}.", warning=True))
    if far := [
        c.name
        for c, own in zip(concepts, codes.T, strict=True)
        if c.kind == "real" and (abs(own[np.isfinite(own)]) > FAR_OUT).any()
    ]:
        text = f"Some answers are over {FAR_OUT} standard deviations from the training mean, for {some(far, 3)}."
        emit(Notice(f"{text} Are they in the same units?", warning=True))
    is_kept = names.isin(list(matches)).to_numpy()
    columns = {role: own[is_kept] for role, own in (columns | {"image": names.map(matches)}).items()}
    return _merged(columns, codes[is_kept], concepts, problems)


def _check_minus_ones(binary: Sequence[pd.Series], problems: Problems) -> None:
    if unclear := [str(column.name) for column in cells.unclear_minus_ones(binary)]:
        problems.add(
            f"-1 may mean no or can't tell in {some(unclear, 3)}, since the answers also have blanks or zeros. "
            "Write 0 for no, and ? for can't tell."
        )


def _tell_of_unread(file: AnswerFile, headers: Sequence[str], unanswered: Sequence[str], emit: Emit) -> None:
    if not headers:
        return
    near = (
        (header, difflib.get_close_matches(header, unanswered, 1, NEARLY_ALIKE)) for header in headers[:MOST_COMPARED]
    )
    slips = [f"{header} for {names[0]}" for header, names in near if names]
    text = f"These columns of {file.name} are not concepts of the model, and are not read: {some(headers, 5)}."
    emit(Notice(text + f" Is {some(slips, 3)} a slip?" * bool(slips), warning=bool(slips)))


def _without_form_prefixes(table: TextTable, concepts: Sequence[Concept]) -> TextTable:
    """`Answer.wing` is the column `wing`, unless the model has the longer name or the table has the shorter one."""
    names = {folded(name) for concept in concepts for name in (concept.name, concept.group)}
    short = [FORM_PREFIX.sub("", header) for header in table.headers]
    headers = [
        header if folded(header) in names or short.count(name) > 1 else name
        for header, name in zip(table.headers, short, strict=True)
    ]
    return replace(table, headers=headers)


def _with_groups_spread(table: TextTable, concepts: Sequence[Concept], problems: Problems) -> TextTable:
    """A column that is named after a group holds the group's choices that were ticked, as in Label Studio."""
    choices: dict[str, list[str]] = {}
    for concept in concepts:
        if concept.kind == "binary" and concept.name.startswith(prefix := concept.group + GROUP_SEPARATOR):
            choices.setdefault(concept.group, []).append(concept.name.removeprefix(prefix))
    names = {concept.name for concept in concepts}
    for group, members in choices.items():
        headers = [header for header in table.headers if revived(header) == group]
        headers = headers or [
            h for h in table.headers if folded(revived(h)) == folded(group) and h not in {*names, *choices}
        ]
        has_members = any(folded(revived(h)).startswith(folded(group + GROUP_SEPARATOR)) for h in table.headers)
        if len(headers) == 1 and group not in names and not has_members:
            table = replace(table, headers=[group if header == headers[0] else header for header in table.headers])
            table = label_studio.with_ticks(table, group, members, _is_no_answer, problems)
    return table


def _concept_headers(table: TextTable, concepts: Sequence[Concept], problems: Problems) -> dict[str, str]:
    exact = {concept.name: concept.name for concept in concepts}
    loose = {folded(name): name for name in exact}
    headers: dict[str, str] = {}
    for header in table.headers:
        name = exact.get(revived(header)) or loose.get(folded(revived(header)))
        if name and headers.setdefault(name, header) != header:
            problems.add(f"The columns {headers[name]!r} and {header!r} both name the concept {name}.")
    if not headers:
        problems.add(f"No column is named after a concept, such as {some(exact, 3)}. It has {some(table.headers, 5)}.")
        for header in filter(lambda header: table.column(header).isin(list(exact)).any(), table.headers):
            problems.add(f"{header} holds the concepts' names. Pivot the table, so that each concept has a column.")
        problems.raise_if_any()
    return headers


def _roles(table: TextTable, taken: set[str], problems: Problems) -> dict[str, str]:
    free, roles = [header for header in dict.fromkeys(table.headers) if header not in taken], {}
    for role, pattern in ROLES.items():
        found = [header for header in free if folded(header) == role] or list(filter(pattern.fullmatch, free))
        if len(found) > 1:
            problems.add(f"Any of {some(found)} may be the {role} column. Name that one {role!r}.")
        elif found:
            roles[role] = found[0]
        elif role == "image" and table.headers[0] in free:
            roles[role] = table.headers[0]
        elif role == "image":
            problems.add("No column names the images. Name it 'image'.")
    return roles


def _codes(column: pd.Series, concept: Concept, problems: Problems) -> pd.Series:
    """As in `Batch.concepts`."""
    cells.check_cells(column, problems)
    exact = {category: position for position, category in enumerate(concept.categories)}
    positions = {cells.spelling_key(category): position for category, position in exact.items()}

    def is_category(text: str) -> bool:
        return cells.spelling_key(text) in positions

    column = cells.rename_values(column, revived)
    column = cells.rename_values(column, lambda text: "" if _is_no_answer(text) and not is_category(text) else text)
    remedy = "Correct them, or leave them blank for no answer."
    if concept.kind == "real":
        scores = (cells.parse_numbers(column, remedy, problems) - concept.mean) / concept.std
        if scores.count() >= FEWEST_TO_TELL_UNITS and scores.abs().median() > FAR_OUT:
            problems.add(
                f"Most answers for {column.name} are over {FAR_OUT} standard deviations from the training mean of "
                f"{concept.mean:.4g}. Give them in the units of the training data."
            )
        return scores
    if concept.kind == "binary":
        return cells.parse_truths(column, remedy, problems)
    if odd := [text for text in column.unique() if text and not is_category(text)]:
        fault = f"{column.name} is none of the model's categories"
        cells.report(column, column.isin(odd), fault, f"{suggest(odd[0], concept.categories)} {remedy}", problems)
    return column.astype(str).map(lambda text: exact.get(text, positions.get(cells.spelling_key(text), np.nan)))


def _merged(
    columns: Mapping[str, pd.Series], codes: np.ndarray, concepts: Sequence[Concept], problems: Problems
) -> AnswerTable:
    """One person's rows of an image may each hold some of the answers, with a certainty of their own."""
    keys = [columns[role].astype(str) for role in ("image", "annotator") if role in columns]
    owner, people = pd.MultiIndex.from_arrays(keys).factorize()
    rows, positions = np.nonzero(~np.isnan(codes))
    is_answer = np.isfinite(codes[rows, positions])
    merged, source = (
        np.full((len(people), len(concepts)), np.nan, np.float32),
        np.zeros((len(people), len(concepts)), np.int64),
    )
    merged[owner[rows], positions] = np.inf  # unless another of their rows can tell
    rows, positions = rows[is_answer], positions[is_answer]
    merged[owner[rows], positions], source[owner[rows], positions] = codes[rows, positions], rows
    differing = np.flatnonzero(merged[owner[rows], positions] != codes[rows, positions])
    numbers = columns["image"].index
    cases = [
        f"rows {numbers[row]} and {numbers[source[owner[row], position]]} ({concepts[position].name})"
        for row, position in zip(rows[differing[:10]], positions[differing[:10]], strict=True)
    ]
    remedy = "Keep one." if "annotator" in columns else "If they are different people's, add a column 'annotator'."
    problems.add_cases("One person gives two answers of one image", cases, len(differing), remedy)
    problems.raise_if_any()
    has_answers = ~np.isnan(merged).all(1)
    levels = {}
    for role, rename in (("certainty", _certainty), ("annotator", str)):
        if role in columns:
            own = cells.rename_values(columns[role], rename).cat.remove_unused_categories()
            by_answer = torch.from_numpy(own.cat.codes.to_numpy(np.int32)[source[has_answers]])
            levels[role] = Levels(tuple(own.cat.categories), by_answer)
    people = people[has_answers]
    annotators = list(people.get_level_values(1)) if "annotator" in columns else None
    given = torch.from_numpy(merged[has_answers])
    answers = Answers(given, levels).only(given.isfinite())
    return AnswerTable(list(people.get_level_values(0)), annotators, answers, ~given.isnan())


def _is_no_answer(text: str) -> bool:
    return cells.is_missing(text) or cells.says_cannot_tell(text)


def _certainty(text: str) -> str:
    """Numbers keep one digit, so that each level has enough answers to be judged by."""
    text = "" if cells.is_missing(text) else cells.as_it_looks(text)
    number = cells.number(text.replace(",", ".").removesuffix("%").strip())
    return text if number is None else f"{float(f'{number:.1g}'):g}"
