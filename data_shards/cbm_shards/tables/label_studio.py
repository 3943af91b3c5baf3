"""Label Studio writes one choice as plain text, and anything else as JSON inside the cell."""

import difflib
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from cbm_core.errors import some
from cbm_core.schema import ConceptKind
from cbm_shards.format.source import GROUP_SEPARATOR, MOST_CATEGORIES, natural_sorted
from cbm_shards.problems import Problems
from cbm_shards.tables import cells, listed_cells
from cbm_shards.tables.table_files import TextTable

LIST_SEPARATOR = re.compile(r"\s*(?:[,;|/&+\n]|\band\b)\s*")
NO_CHOICE, MISSPELT = "none", 0.75  # the second is the likeness of grey and gray
JSON_STARTS = ('{"', '[{"')


def with_plain_cells(table: TextTable) -> TextTable:
    """A rating, a number or a lone choice becomes its value. Several choices are put in one order."""
    changed = {
        position: cells.rename_values(column, _plain) for position, column in table.cells.items() if _has_json(column)
    }
    return replace(table, cells=pd.DataFrame({**table.cells, **changed})) if changed else table


def check_one_value(column: pd.Series, problems: Problems, may_be_several: bool = False) -> None:
    if not _has_json(column):
        return
    answers = {text: answer for text in column.cat.categories if (answer := _answer(text))}
    several = [text for text, answer in answers.items() if _choices(answer)]
    if not may_be_several:
        remedy = "A label takes one. Keep one in each row, or name the column with --concepts."
        cells.report(column, column.isin(several), f"{column.name} holds several choices", remedy, problems)
    remedy = "A cell must hold a text, a number or choices, and no box or other object."
    objects = [text for text in answers if text.startswith("[")]
    cells.report(column, column.isin(objects), f"{column.name} holds JSON", remedy, problems)


def with_choices_as_concepts(
    table: TextTable, concepts: Mapping[str, ConceptKind], stated: Collection[str], problems: Problems
) -> tuple[TextTable, dict[str, ConceptKind]]:
    """A column whose cells list several choices becomes a group of binary concepts, one for each choice.

    Lists that were typed, such as `rust|mould`, count too, except in the columns whose kind is `stated`.
    """
    kinds: dict[str, ConceptKind] = {}
    for header, kind in concepts.items():
        check_one_value(column := table.column(header), problems, may_be_several=True)
        is_guessed_text = kind == "categorical" and header not in stated
        ticked = _ticked(column, may_be_typed=is_guessed_text)
        choices = natural_sorted({choice for each in ticked.values() for choice in each})
        if all(len(each) <= 1 for each in ticked.values()) or len(choices) > MOST_CATEGORIES:
            if is_guessed_text:
                listed_cells.check_word_order(column, problems)
            kinds[header] = kind
            continue
        added = {f"{header}{GROUP_SEPARATOR}{choice}": _is_ticked(column, ticked, choice) for choice in choices}
        if taken := [name for name in added if name in table.headers]:
            problems.add(f"{header} holds lists of choices, and other columns are named after them: {some(taken, 3)}.")
        table = table.with_new_columns(added).remarking(f"{header} holds lists of choices, read as {some(added, 3)}.")
        kinds |= dict.fromkeys(added, "binary")
    return table, kinds


def with_ticks(
    table: TextTable, header: str, choices: Sequence[str], is_no_answer: Callable[[str], bool], problems: Problems
) -> TextTable:
    """The same where the choices are known, and may also be typed as a list. The column gives way to one for each."""
    known, column = {cells.spelling_key(choice): choice for choice in choices}, table.column(header)

    def listed(text: str) -> list[str]:
        typed = [text] if cells.spelling_key(text) in known else listed_cells.quoted_items(text)
        items = _choices(_answer(text)) or (LIST_SEPARATOR.split(text) if typed is None else typed)
        return [item if item in choices else known.get(cells.spelling_key(item), item) for item in items if item]

    ticked = {text: listed(text) for text in column.cat.categories if not is_no_answer(text)}
    added = {f"{header}{GROUP_SEPARATOR}{choice}": _is_ticked(column, ticked, choice) for choice in choices}
    others = natural_sorted(
        {item for each in ticked.values() for item in each if item.lower() != NO_CHOICE} - {*choices}
    )
    for other in others[: cells.MOST_PAIRS]:
        if near := difflib.get_close_matches(other.lower(), choices, 1, MISSPELT):
            is_wrong = column.isin([text for text, each in ticked.items() if other in each])
            remedy = f"Write {near[0]!r} if that is meant, or else 'other'."
            cells.report(column, is_wrong, f"{header} has no choice {other!r}", remedy, problems)
    if others:
        text = f"In {header}, the model has no concept for {some(map(repr, others), 5)}."
        table = table.warning(f"{text} A cell that names none of {some(choices)} says no to them all.")
    return table.with_new_columns(added).without_columns([header])


def _ticked(column: pd.Series, may_be_typed: bool) -> dict[str, list[str]]:
    """Each cell's choices, if the column holds lists. A typed choice keeps its first spelling."""
    if _has_json(column):
        return {text: _choices(_answer(text)) or [text] for text in column.cat.categories if text}
    first: dict[str, str] = {}
    return {
        text: [first.setdefault(cells.spelling_key(item), item) for item in items if item.lower() != NO_CHOICE]
        for text, items in (listed_cells.listed_items(column) if may_be_typed else {}).items()
    }


def _is_ticked(column: pd.Series, ticked: Mapping[str, list[str]], choice: str) -> pd.Series:
    return cells.rename_values(column, lambda text: str(int(choice in ticked[text])) if text in ticked else text)


def _has_json(column: pd.Series) -> bool:
    return bool(column.cat.categories.astype(str).str.startswith(JSON_STARTS).any())


def _answer(text: str) -> dict[str, Any]:
    """Empty unless the text is a JSON object, or a list of them."""
    try:
        value = json.loads(text, parse_float=str, parse_int=str) if text.startswith(JSON_STARTS) else {}
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else value[0] if len(value) == 1 else {"list": value}


def _choices(answer: Mapping[str, Any]) -> list[str]:
    choices = answer.get("choices") if len(answer) == 1 else None
    is_plain = isinstance(choices, list) and all(isinstance(choice, str) for choice in choices)
    return sorted({choice.strip() for choice in choices or ()}) if is_plain else []


def _plain(text: str) -> str:
    answer = _answer(text)
    if answer == {"choices": []}:
        return ""
    if choices := _choices(answer):
        return choices[0] if len(choices) == 1 else json.dumps({"choices": choices}, ensure_ascii=False)
    value = answer.get("rating", answer.get("number")) if len(answer) == 1 else None
    return value if isinstance(value, str) else text
