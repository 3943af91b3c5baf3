"""Reads a table of people's answers about the concepts of images, as `--answers` takes it."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from cbm_core.answers.answer_model import AnswerLevels, ConceptAnswers
from cbm_core.answers.concept_values import SUSPICIOUS_Z_SCORE
from cbm_core.answers.spellings import normalise_text, parse_number, says_cannot_tell, spelling_key
from cbm_core.errors import UserError, short_list, suggest
from cbm_core.events import Emit, Notice
from cbm_core.schema import GROUP_SEPARATOR, Concept
from cbm_core.storage.spreadsheets import unescape_formula
from cbm_shards.problems import Problems
from cbm_shards.tables import cells, label_studio
from cbm_shards.tables.decimal_marks import with_decimal_points
from cbm_shards.tables.name_matching import match_image_names, normalise_path
from cbm_shards.tables.rejected_rows import without_rejected
from cbm_shards.tables.table_files import TableFile, TextTable
from cbm_shards.tables.table_headers import ROLE_HEADERS, TYPO_SIMILARITY, fold_header

MOST_HEADERS_CHECKED_FOR_TYPOS = 100
CROWD_PREFIX = re.compile(r"^(input|output|answer)[.:](?!:)", re.IGNORECASE)  # as crowd platforms name their columns
FEWEST_ANSWERS_TO_CHECK_UNITS = 3
CANNOT_TELL_CODE = np.inf  # marks "can't tell" while a table is read; NaN marks an empty cell


@dataclass(frozen=True)
class AnswerTable:
    """People's answers about k concepts, with one row for each image and annotator."""

    images: list[str]  # each row's image, spelt as in the data set
    annotators: list[str] | None  # each row's annotator, if the table names them
    answers: ConceptAnswers
    is_asked: torch.Tensor  # (rows, k); true for an answer, and also for "can't tell"

    @property
    def is_full(self) -> torch.Tensor:
        """(rows,): true if the person was asked at least half of the questions, and so probably all of them."""
        return 2 * self.is_asked.sum(1) >= self.is_asked.shape[1]

    def presumably_asked(self) -> torch.Tensor:
        """Return a (rows, k) mask of the questions that each person was probably asked.

        In a full row, an empty cell is a question that could not be answered. In other rows, it was not asked.
        """
        return self.is_asked | self.is_full[:, None]


def read_answers(
    file: TableFile, concepts: Sequence[Concept], images: Sequence[str], emit: Emit, are_files: bool = False
) -> AnswerTable:
    """Read a table with a column of images, a column for any of the concepts, and optionally annotator and certainty.

    Args:
        file: The table.
        concepts: The model's concepts. A column is named after a concept, or after a group of binary concepts.
        images: The known images. Rows about other images are left out, with a warning.
        emit: Receives the warnings.
        are_files: Whether `images` are paths of files, and not names in a data set.

    Returns:
        The answers, with all rows of the same image and annotator merged into one.

    Raises:
        UserError: If a cell cannot be read, a person gives two different answers, or no image is known.
    """
    concept_names = [concept.name for concept in concepts]
    table = _without_crowd_prefixes(file.read(["image", *concept_names]), concepts)
    problems = Problems(file.name, table.notes, "read")
    rows_in_file = len(table.cells)
    table = without_rejected(table, concept_names, problems)
    table, codes, concept_headers = encode_concept_columns(table, concepts, file.decimal, problems)
    role_headers = _role_headers(table, set(concept_headers.values()), problems)
    used_headers = [*concept_headers.values(), *role_headers.values()]
    if "image" not in role_headers or any(map(table.header_fault, role_headers.values())):
        table.require(role_headers.values(), problems)

    columns = {
        role: cells.rename_values(table.column(header), unescape_formula) for role, header in role_headers.items()
    }
    for column in columns.values():
        cells.check_cells(column, problems)
    names = cells.rename_values(columns["image"], normalise_path)
    cells.report_rows(names, names == "", f"{names.name} is blank", "", problems)
    matches = match_image_names(filter(None, names.unique()), images, problems, are_files)
    if "annotator" in columns:
        columns["annotator"] = cells.with_one_spelling(columns["annotator"], problems)
    if not problems and np.isnan(codes).all():
        problems.add("It holds no answer: every concept's cell is blank.")
    problems.raise_if_any()

    if rejected := rows_in_file - len(table.cells):
        emit(Notice(f"Rows of rejected work left out of {file.name}: {rejected:,}."))
    for warning in table.notes:
        emit(Notice(warning, warning=True))
    if unused := [header for header in table.headers if header and header not in used_headers]:
        emit(_notice_of_unused_columns(file, unused, [name for name in concept_names if name not in concept_headers]))
    if not matches:
        raise UserError(
            f"No image of {file.name} is among these. It has {names.iloc[0]!r}, and they are named like {images[0]!r}."
        )
    if unmatched := [name for name in names.unique() if name not in matches]:
        text = f"{len(unmatched):,} of the {names.nunique():,} images in {file.name} are not among these"
        emit(Notice(f"{text}, and their answers are left out: {short_list(unmatched, 3)}.", warning=True))
    _warn_of_outliers(codes, concepts, emit)

    is_kept = names.isin(list(matches)).to_numpy()
    columns["image"] = names.map(matches)
    return _merge_rows({role: column[is_kept] for role, column in columns.items()}, codes[is_kept], concepts, problems)


def _encode_table(
    table: TextTable, concepts: Sequence[Concept], headers: Mapping[str, str], problems: Problems
) -> np.ndarray:
    """Return the (rows, k) codes of all answers. `headers` gives the column of each concept that has one."""
    codes = np.full((len(table.cells), len(concepts)), np.nan, np.float32)
    binary_columns = []
    for position, concept in enumerate(concepts):
        if concept.name not in headers:
            continue
        column = table.column(headers[concept.name])
        codes[:, position] = answers = _encode_column(column, concept, problems)
        cannot_tell = column.isin(list(filter(says_cannot_tell, column.cat.categories)))
        codes[answers.isna() & cannot_tell, position] = CANNOT_TELL_CODE
        if concept.kind == "binary":
            binary_columns.append(column)
    _report_ambiguous_minus_ones(binary_columns, problems)
    return codes


def _warn_of_outliers(codes: np.ndarray, concepts: Sequence[Concept], emit: Emit) -> None:
    """Warn if an answer for a real concept is so far from the training data that its unit may be wrong."""
    with_outliers = [
        concept.name
        for concept, z_scores in zip(concepts, codes.T, strict=True)
        if concept.kind == "real" and (abs(z_scores[np.isfinite(z_scores)]) > SUSPICIOUS_Z_SCORE).any()
    ]
    if with_outliers:
        text = f"Some answers are over {SUSPICIOUS_Z_SCORE} standard deviations from the training mean"
        emit(Notice(f"{text}, for {short_list(with_outliers, 3)}. Are they in the same units?", warning=True))


def _report_ambiguous_minus_ones(binary: Sequence[pd.Series], problems: Problems) -> None:
    if unclear := [str(column.name) for column in cells.columns_with_ambiguous_minus_one(binary)]:
        problems.add(
            f"-1 may mean no or can't tell in {short_list(unclear, 3)}, since the answers also have blanks or zeros. "
            "Write 0 for no, and ? for can't tell."
        )


def _notice_of_unused_columns(file: TableFile, headers: Sequence[str], unanswered: Sequence[str]) -> Notice:
    """Return a notice that lists the unused `headers`. It is a warning if one resembles an `unanswered` concept."""
    typos = [
        f"{header} for {similar[0]}"
        for header in headers[:MOST_HEADERS_CHECKED_FOR_TYPOS]
        if (similar := difflib.get_close_matches(header, unanswered, 1, TYPO_SIMILARITY))
    ]
    text = f"These columns of {file.name} are not concepts of the model, and are not read: {short_list(headers, 5)}."
    return Notice(f"{text} Is {short_list(typos, 3)} a typo?", warning=True) if typos else Notice(text)


def _without_crowd_prefixes(table: TextTable, concepts: Sequence[Concept]) -> TextTable:
    """Rename a column such as `Answer.wing` to `wing`, unless the model has the long name or the table has both."""
    names = {fold_header(name) for concept in concepts for name in (concept.name, concept.group)}
    short = [CROWD_PREFIX.sub("", header) for header in table.headers]
    headers = [
        header if fold_header(header) in names or short.count(name) > 1 else name
        for header, name in zip(table.headers, short, strict=True)
    ]
    return replace(table, headers=headers)


def _expand_group_columns(table: TextTable, concepts: Sequence[Concept], problems: Problems) -> TextTable:
    """Replace each column that is named after a group, and lists its ticked choices, with the group's 0/1 columns."""
    choices: dict[str, list[str]] = {}
    for concept in concepts:
        if concept.kind == "binary" and concept.name.startswith(prefix := concept.group + GROUP_SEPARATOR):
            choices.setdefault(concept.group, []).append(concept.name.removeprefix(prefix))
    names = {concept.name for concept in concepts}
    for group, members in choices.items():
        headers = [header for header in table.headers if unescape_formula(header) == group]
        headers = headers or [
            header
            for header in table.headers
            if fold_header(unescape_formula(header)) == fold_header(group) and header not in {*names, *choices}
        ]
        has_members = any(
            fold_header(unescape_formula(header)).startswith(fold_header(group + GROUP_SEPARATOR))
            for header in table.headers
        )
        if len(headers) == 1 and group not in names and not has_members:
            table = replace(table, headers=[group if header == headers[0] else header for header in table.headers])
            table = label_studio.expand_known_choices(table, group, members, _is_no_answer, problems)
    return table


def encode_concept_columns(
    table: TextTable, concepts: Sequence[Concept], decimal: str | None, problems: Problems
) -> tuple[TextTable, np.ndarray, dict[str, str]]:
    """Read the columns of a table that are named after a model's concepts, or after groups of them.

    Args:
        table: The table.
        concepts: The model's concepts.
        decimal: The decimal mark that the user gave.
        problems: Collects the cells that cannot be read.

    Returns:
        The table with a column for each concept of a group, the (rows, k) codes, and each found concept's header.
    """
    table = _expand_group_columns(label_studio.simplify_json_cells(table), concepts, problems)
    headers = _concept_headers(table, concepts, problems)
    table.require(headers.values(), problems)
    numeric = [headers[concept.name] for concept in concepts if concept.name in headers and not concept.categories]
    table = with_decimal_points(table, numeric, decimal, problems)
    return table, _encode_table(table, concepts, headers, problems), headers


def _concept_headers(table: TextTable, concepts: Sequence[Concept], problems: Problems) -> dict[str, str]:
    """Return the header of each concept that has a column, by the concept's name. Case and spacing may differ."""
    exact = {concept.name: concept.name for concept in concepts}
    loose = {fold_header(name): name for name in exact}
    headers: dict[str, str] = {}
    for header in table.headers:
        name = exact.get(unescape_formula(header)) or loose.get(fold_header(unescape_formula(header)))
        if name and headers.setdefault(name, header) != header:
            problems.add(f"The columns {headers[name]!r} and {header!r} both name the concept {name}.")
    if not headers:
        problems.add(
            f"No column is named after a concept, such as {short_list(exact, 3)}. "
            f"It has {short_list(table.headers, 5)}."
        )
        for header in filter(lambda header: table.column(header).isin(list(exact)).any(), table.headers):
            problems.add(f"{header} holds the concepts' names. Pivot the table, so that each concept has a column.")
        problems.raise_if_any()
    return headers


def _role_headers(table: TextTable, taken: set[str], problems: Problems) -> dict[str, str]:
    """Return the headers of the image, annotator and certainty columns, as far as the table has them.

    The `taken` headers are concepts. If no header names the images, the first column is used.
    """
    free = [header for header in dict.fromkeys(table.headers) if header not in taken]
    roles = {}
    for role, pattern in ROLE_HEADERS.items():
        found = [header for header in free if fold_header(header) == role] or list(filter(pattern.fullmatch, free))
        if len(found) > 1:
            problems.add(f"Any of {short_list(found)} may be the {role} column. Name that one {role!r}.")
        elif found:
            roles[role] = found[0]
        elif role == "image" and table.headers[0] in free:
            roles[role] = table.headers[0]
        elif role == "image":
            problems.add("No column names the images. Name it 'image'.")
    return roles


def _encode_column(column: pd.Series, concept: Concept, problems: Problems) -> pd.Series:
    """Return one concept's answers as in `Batch.concepts`: 0 or 1, a category's position or a z-score, or NaN."""
    cells.check_cells(column, problems)
    exact = {category: position for position, category in enumerate(concept.categories)}
    positions = {spelling_key(category): position for category, position in exact.items()}

    def is_category(text: str) -> bool:
        return spelling_key(text) in positions

    column = cells.rename_values(column, unescape_formula)
    column = cells.rename_values(column, lambda text: "" if _is_no_answer(text) and not is_category(text) else text)
    remedy = "Correct them, or leave them blank for no answer."
    if concept.kind == "real":
        z_scores = (cells.parse_numbers(column, remedy, problems) - concept.mean) / concept.std
        if z_scores.count() >= FEWEST_ANSWERS_TO_CHECK_UNITS and z_scores.abs().median() > SUSPICIOUS_Z_SCORE:
            problems.add(
                f"Most answers for {column.name} are over {SUSPICIOUS_Z_SCORE} standard deviations from the "
                f"training mean of {concept.mean:.4g}. Give them in the units of the training data."
            )
        return z_scores
    if concept.kind == "binary":
        return cells.parse_binary(column, remedy, problems)
    if unknown := [text for text in column.unique() if text and not is_category(text)]:
        fault = f"{column.name} is none of the model's categories"
        cells.report_rows(
            column, column.isin(unknown), fault, f"{suggest(unknown[0], concept.categories)} {remedy}", problems
        )
    return column.astype(str).map(lambda text: exact.get(text, positions.get(spelling_key(text), np.nan)))


def _merge_rows(
    columns: Mapping[str, pd.Series], codes: np.ndarray, concepts: Sequence[Concept], problems: Problems
) -> AnswerTable:
    """Merge the rows of the same image and annotator. Each may hold some of the answers, with a separate certainty.

    Args:
        columns: The image column, and the annotator and certainty columns if there are any.
        codes: The answers, (rows, k).
        concepts: The k concepts.
        problems: Collects the answers that contradict each other.
    """
    keys = [columns[role].astype(str) for role in ("image", "annotator") if role in columns]
    merged_row, merged_keys = pd.MultiIndex.from_arrays(keys).factorize()
    merged = np.full((len(merged_keys), len(concepts)), np.nan, np.float32)
    source_row = np.zeros(merged.shape, np.int64)  # the row that each merged answer came from

    rows, positions = np.nonzero(~np.isnan(codes))
    merged[merged_row[rows], positions] = CANNOT_TELL_CODE  # an answer in another row replaces it below
    rows, positions = np.nonzero(np.isfinite(codes))
    merged[merged_row[rows], positions] = codes[rows, positions]
    source_row[merged_row[rows], positions] = rows

    conflicts = np.flatnonzero(merged[merged_row[rows], positions] != codes[rows, positions])
    row_numbers = columns["image"].index
    cases = [
        f"rows {row_numbers[row]} and {row_numbers[source_row[merged_row[row], position]]} ({concepts[position].name})"
        for row, position in zip(rows[conflicts[:10]], positions[conflicts[:10]], strict=True)
    ]
    remedy = "Keep one." if "annotator" in columns else "If they are different people's, add a column 'annotator'."
    problems.add_cases("One person gives two answers of one image", cases, len(conflicts), remedy)
    problems.raise_if_any()

    has_answers = ~np.isnan(merged).all(1)
    levels = {}
    for role, rename in (("certainty", _certainty_level), ("annotator", str)):
        if role in columns:
            column = cells.rename_values(columns[role], rename).cat.remove_unused_categories()
            by_answer = torch.from_numpy(column.cat.codes.to_numpy(np.int32)[source_row[has_answers]])
            levels[role] = AnswerLevels(tuple(column.cat.categories), by_answer)
    merged_keys = merged_keys[has_answers]
    annotators = list(merged_keys.get_level_values(1)) if "annotator" in columns else None
    given = torch.from_numpy(merged[has_answers])
    answers = ConceptAnswers(given, levels).only(given.isfinite())
    return AnswerTable(list(merged_keys.get_level_values(0)), annotators, answers, ~given.isnan())


def _is_no_answer(text: str) -> bool:
    return cells.is_missing(text) or says_cannot_tell(text)


def _certainty_level(text: str) -> str:
    """Return the level for a stated certainty. A number keeps one digit, so that each level has enough answers."""
    text = "" if cells.is_missing(text) else normalise_text(text)
    number = parse_number(text.replace(",", ".").removesuffix("%").strip())
    return text if number is None else f"{float(f'{number:.1g}'):g}"
