"""Reads cells that hold several choices, as Label Studio exports them or as people type them.

Label Studio writes one choice as plain text, and anything else as JSON inside the cell.
"""

import difflib
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from cbm_core.answers.spellings import spelling_key
from cbm_core.errors import short_list
from cbm_core.schema import GROUP_SEPARATOR, ConceptKind
from cbm_shards.format.source import MOST_CATEGORIES, natural_sorted
from cbm_shards.problems import Problems
from cbm_shards.tables import cells, listed_cells
from cbm_shards.tables.table_files import TextTable

LIST_SEPARATOR = re.compile(r"\s*(?:[,;|/&+\n]|\band\b)\s*")
NO_CHOICE = "none"
MISSPELLING_SIMILARITY = 0.75  # the similarity of grey and gray, by difflib
JSON_STARTS = ('{"', '[{"')


def simplify_json_cells(table: TextTable) -> TextTable:
    """Return `table` with plain text for a rating, a number or a single choice. Several choices are sorted."""
    changed = {
        position: cells.rename_values(column, _simplify_cell)
        for position, column in table.cells.items()
        if _has_json(column)
    }
    return replace(table, cells=pd.DataFrame({**table.cells, **changed})) if changed else table


def check_json_cells(column: pd.Series, problems: Problems, may_be_several: bool = False) -> None:
    """Report the cells whose JSON cannot be used, such as bounding boxes.

    Args:
        column: A column after `simplify_json_cells`.
        problems: Collects those cells.
        may_be_several: Allow several choices in a cell.
    """
    if not _has_json(column):
        return
    answers = {text: answer for text in column.cat.categories if (answer := _parse_answer(text))}
    several = [text for text, answer in answers.items() if _choices_in(answer)]
    if not may_be_several:
        remedy = "For several findings for an image, add --multi-label. Otherwise keep one in each row."
        cells.report_rows(column, column.isin(several), f"{column.name} holds several choices", remedy, problems)
    remedy = "A cell must hold a text, a number or choices, and no box or other object."
    objects = [text for text in answers if text.startswith("[")]
    cells.report_rows(column, column.isin(objects), f"{column.name} holds JSON", remedy, problems)


def expand_choice_lists(
    table: TextTable, concepts: Mapping[str, ConceptKind], stated: Collection[str], problems: Problems
) -> tuple[TextTable, dict[str, ConceptKind]]:
    """Turn each concept whose cells list several choices into a group of binary concepts, such as `findings::rust`.

    Args:
        table: The table.
        concepts: The kind of each concept's column, by header.
        stated: The headers whose kind the user gave. In these, a typed list such as `rust|mould` stays one category.
        problems: Collects the cells that cannot be read.

    Returns:
        The table with a 0/1 column added for each choice, and the kinds of the concepts after this change.
    """
    kinds: dict[str, ConceptKind] = {}
    for header, kind in concepts.items():
        column = table.column(header)
        check_json_cells(column, problems, may_be_several=True)
        is_guessed_text = kind == "categorical" and header not in stated
        ticked = _choices_by_text(column, may_be_typed=is_guessed_text)
        choices = natural_sorted({choice for chosen in ticked.values() for choice in chosen})
        if all(len(chosen) <= 1 for chosen in ticked.values()) or len(choices) > MOST_CATEGORIES:
            if is_guessed_text:
                listed_cells.check_word_order(column, problems)
            kinds[header] = kind
            continue
        added = {f"{header}{GROUP_SEPARATOR}{choice}": _choice_column(column, ticked, choice) for choice in choices}
        if taken := [name for name in added if name in table.headers]:
            problems.add(
                f"{header} holds lists of choices, and other columns are named after them: {short_list(taken, 3)}."
            )
        table = table.with_new_columns(added).with_remarks(
            f"{header} holds lists of choices, read as {short_list(added, 3)}."
        )
        kinds |= dict.fromkeys(added, "binary")
    return table, kinds


def expand_known_choices(
    table: TextTable, header: str, choices: Sequence[str], is_no_answer: Callable[[str], bool], problems: Problems
) -> TextTable:
    """Replace a column that lists choices with a 0/1 column for each of the known choices.

    Args:
        table: The table.
        header: The column. Its cells are Label Studio's JSON, or typed lists such as `red and blue`.
        choices: The possible choices. Each gets the column `HEADER::CHOICE`.
        is_no_answer: Tells which texts give no answer. Those are copied unchanged to the new columns.
        problems: Collects the choices that seem to be misspelt.

    Returns:
        The new table, with a warning if the cells name other choices.
    """
    column = table.column(header)
    known = {spelling_key(choice): choice for choice in choices}

    def parse_choices(text: str) -> list[str]:
        typed = [text] if spelling_key(text) in known else listed_cells.parse_quoted_list(text)
        items = _choices_in(_parse_answer(text)) or (LIST_SEPARATOR.split(text) if typed is None else typed)
        return [item if item in choices else known.get(spelling_key(item), item) for item in items if item]

    ticked = {text: parse_choices(text) for text in column.cat.categories if not is_no_answer(text)}
    added = {f"{header}{GROUP_SEPARATOR}{choice}": _choice_column(column, ticked, choice) for choice in choices}
    others = natural_sorted(
        {item for chosen in ticked.values() for item in chosen if item.lower() != NO_CHOICE} - {*choices}
    )
    for other in others[: cells.MOST_REPORTED_PAIRS]:
        if near := difflib.get_close_matches(other.lower(), choices, 1, MISSPELLING_SIMILARITY):
            is_wrong = column.isin([text for text, chosen in ticked.items() if other in chosen])
            remedy = f"Write {near[0]!r} if that is meant, or else 'other'."
            cells.report_rows(column, is_wrong, f"{header} has no choice {other!r}", remedy, problems)
    if others:
        text = f"In {header}, the model has no concept for {short_list(map(repr, others), 5)}."
        table = table.with_warnings(f"{text} A cell that names none of {short_list(choices)} says no to them all.")
    return table.with_new_columns(added).without_columns([header])


def listed_choices(text: str) -> list[str]:
    """Return the choices in a cell of Label Studio's that has several, and none for any other `text`."""
    return _choices_in(_parse_answer(text))


def _choices_by_text(column: pd.Series, may_be_typed: bool) -> dict[str, list[str]]:
    """Return the choices in each text of `column`, or an empty dict if it does not hold lists.

    With `may_be_typed`, lists such as `rust|mould` count too, and each choice keeps the first of its spellings.
    """
    if _has_json(column):
        return {text: _choices_in(_parse_answer(text)) or [text] for text in column.cat.categories if text}
    first: dict[str, str] = {}
    return {
        text: [first.setdefault(spelling_key(item), item) for item in items if item.lower() != NO_CHOICE]
        for text, items in (listed_cells.parse_lists(column) if may_be_typed else {}).items()
    }


def _choice_column(column: pd.Series, ticked: Mapping[str, list[str]], choice: str) -> pd.Series:
    """Return "1" where a cell has the `choice`, and "0" where it has not. Texts outside `ticked` stay as they are."""
    return cells.rename_values(column, lambda text: str(int(choice in ticked[text])) if text in ticked else text)


def _has_json(column: pd.Series) -> bool:
    return bool(column.cat.categories.astype(str).str.startswith(JSON_STARTS).any())


def _parse_answer(text: str) -> dict[str, Any]:
    """Return the JSON object in `text`, which may be inside a list, or an empty dict for any other text."""
    try:
        value = json.loads(text, parse_float=str, parse_int=str) if text.startswith(JSON_STARTS) else {}
    except (ValueError, RecursionError):
        return {}
    if isinstance(value, dict):
        return value
    return value[0] if len(value) == 1 else {"list": value}


def _choices_in(answer: Mapping[str, Any]) -> list[str]:
    """Return the sorted choices of an answer such as {"choices": ["a", "b"]}, and none for any other answer."""
    choices = answer.get("choices") if len(answer) == 1 else None
    is_plain = isinstance(choices, list) and all(isinstance(choice, str) for choice in choices)
    return sorted({choice.strip() for choice in choices or ()}) if is_plain else []


def _simplify_cell(text: str) -> str:
    """Return the plain text for a rating, a number or a single choice, and sorted JSON for several choices."""
    answer = _parse_answer(text)
    if answer == {"choices": []}:
        return ""
    if choices := _choices_in(answer):
        return choices[0] if len(choices) == 1 else json.dumps({"choices": choices}, ensure_ascii=False)
    value = answer.get("rating", answer.get("number")) if len(answer) == 1 else None
    return value if isinstance(value, str) else text
