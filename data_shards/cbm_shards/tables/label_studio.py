"""Label Studio writes one choice as plain text, and anything else as JSON inside the cell."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from cbm_core.errors import some
from cbm_core.schema import ConceptKind
from cbm_shards.format.source import GROUP_SEPARATOR, MOST_CATEGORIES, natural_sorted
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import TextTable

LIST_SEPARATOR = re.compile(r"\s*(?:[,;|/&+\n]|\band\b)\s*")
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
    table: TextTable, concepts: Mapping[str, ConceptKind], problems: Problems
) -> tuple[TextTable, dict[str, ConceptKind]]:
    """A column where several choices were ticked becomes a group of binary concepts, one for each choice."""
    kinds: dict[str, ConceptKind] = {}
    for header, kind in concepts.items():
        check_one_value(column := table.column(header), problems, may_be_several=True)
        texts = [text for text in column.cat.categories if text] if _has_json(column) else []
        ticked = {text: _choices(_answer(text)) or [text] for text in texts}
        choices = natural_sorted({choice for own in ticked.values() for choice in own})
        if all(len(own) == 1 for own in ticked.values()) or len(choices) > MOST_CATEGORIES:
            kinds[header] = kind
            continue
        added = {f"{header}{GROUP_SEPARATOR}{choice}": _is_ticked(column, ticked, choice) for choice in choices}
        table = table.with_new_columns(added).remarking(f"{header} holds lists of choices, read as {some(added, 3)}.")
        kinds |= dict.fromkeys(added, "binary")
    return table, kinds


def with_ticks(table: TextTable, header: str, choices: Sequence[str], is_no_answer: Callable[[str], bool]) -> TextTable:
    """The same where the choices are known, and may also be typed as a list. The column gives way to one for each."""
    known, column = {cells.as_it_looks(choice): choice for choice in choices}, table.column(header)

    def listed(text: str) -> list[str]:
        typed = [text] if cells.as_it_looks(text) in known else LIST_SEPARATOR.split(text)
        return [known.get(cells.as_it_looks(each), each) for each in _choices(_answer(text)) or typed if each]

    ticked = {text: listed(text) for text in column.cat.categories if not is_no_answer(text)}
    added = {f"{header}{GROUP_SEPARATOR}{choice}": _is_ticked(column, ticked, choice) for choice in choices}
    if others := natural_sorted({each for own in ticked.values() for each in own} - {*choices}):
        text = f"In {header}, the model has no concept for {some(map(repr, others), 5)}."
        table = table.warning(f"{text} A cell that names none of {some(choices)} says no to them all.")
    table = table.with_new_columns(added)
    return replace(table, headers=["" if own == header else own for own in table.headers])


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
