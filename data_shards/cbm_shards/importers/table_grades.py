"""Reads a label of ordered grades: numbers, or the words that --grades lists."""

from collections.abc import Sequence

import pandas as pd

from cbm_core.answers.spellings import parse_number, spelling_key
from cbm_core.errors import UserError, short_list
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.problems import Problems
from cbm_shards.tables import cells

MOST_GRADES = 200


def split_grades(grades: str | Sequence[object]) -> list[str]:
    """Return the `grades` of the option in order. If they come as one text, commas separate them."""
    names = [grades] if isinstance(grades, str) else list(map(str, grades))
    return [name.strip() for name in (names[0].split(",") if len(names) == 1 else names)]


def parse_grades(known: pd.Series, options: TableOptions, problems: Problems) -> pd.Series:
    """Return the grade of each row in `known`. The result's categories are all grades, from the lowest.

    Args:
        known: The cells that have a label.
        options: Has the `grades` in order, unless they are numbers.
        problems: Collects the cells that are no grade.
    """
    if options.grades:
        grades = list(options.grades)
        remedy = f"--grades has {short_list(grades, 8)}."
        if len(grades) < 2 or len(set(map(spelling_key, grades))) < len(grades):
            raise UserError("--grades must name two or more different grades in order, as in none,mild,severe.")
    else:
        numbers = {spelling_key(text): parse_number(text) for text in known.cat.categories}
        grades = sorted((name for name, value in numbers.items() if value is not None), key=float)
        words = [text for text in known.cat.categories if parse_number(text) is None]
        remedy = "Give the order of words from the lowest, as in --grades none,mild,severe."
        remedy += f" The words here are {short_list(words, 8)}."
    if len(grades) > MOST_GRADES:
        problems.add(f"{known.name} has {len(grades):,} grades, and the limit is {MOST_GRADES}. Use --regression.")
    by_key = {spelling_key(grade): grade for grade in grades}
    values = pd.Categorical(
        known.astype(object).map({text: by_key.get(spelling_key(text)) for text in known.unique()}), grades
    )
    what = "one of the grades" if options.grades else "a number"
    cells.report_rows(known, pd.Series(values.isna(), known.index), f"{known.name} is not {what}", remedy, problems)
    return pd.Series(values, known.index)


def warnings_on_gaps(values: pd.Series) -> list[str]:
    """Return a warning if the numbers that are the grades of `values` are not evenly spaced."""
    grades = list(values.cat.categories)
    if pd.Series(grades, dtype=float).diff().round(9).nunique() < 2:
        return []
    return [
        f"The grades {short_list(grades, 8)} are not evenly spaced, and neighbours still count as one step apart. "
        "If there are grades that no row has, name all with --grades."
    ]
