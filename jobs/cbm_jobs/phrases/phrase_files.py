"""Reads phrases: a line each in a text file, or a table's column `phrase` with their names in any column `concept`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cbm_core.errors import UserError, some
from cbm_core.events import Emit, Notice
from cbm_core.images.inputs import is_path
from cbm_core.storage.files import PathLike, locate
from cbm_core.storage.spreadsheets import revived
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import Reading, parse_table
from cbm_shards.tables.text_files import text_and_encoding

Phrases = PathLike | Sequence[str] | Mapping[str, str]  # a file, the phrases, or each concept's phrase
LINES = ("", ".txt")
MOST_PHRASES = 10_000


class Phrase(NamedTuple):
    concept: str
    text: str


def read_phrases(given: Phrases, sheet: str | None, encoding: str | None, emit: Emit) -> list[Phrase]:
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif is_path(given):
        pairs = _from_file(str(given), sheet, encoding, emit)
    else:
        pairs = [(text, text) for text in given]  # type: ignore[union-attr]
    found = [Phrase(" ".join(name.split()), " ".join(text.split())) for name, text in pairs if text.strip()]
    if not 0 < len(found) <= MOST_PHRASES:
        raise UserError(f"Give from 1 to {MOST_PHRASES:,} phrases. These are {len(found):,}.")
    texts: dict[str, str] = {}
    if twice := [name for name, text in found if texts.setdefault(name, text) != text]:
        raise UserError(f"These concepts have two phrases: {some(twice)}. Keep one of each.")
    if repeats := [phrase.text for phrase, count in Counter(found).items() if count > 1]:
        emit(Notice(f"These phrases are given twice, and count once: {some(repeats)}."))
    return list(dict.fromkeys(found))


def _from_file(name: str, sheet: str | None, encoding: str | None, emit: Emit) -> list[tuple[str, str]]:
    if not (path := locate(name)).is_file():
        raise UserError(f"--phrases: {name} is not a file.")
    if Path(name).suffix.lower() in LINES:
        text, read_as = text_and_encoding(path.read_bytes(), Path(name), encoding)
        if not (encoding or read_as.lower().startswith("utf")):
            emit(Notice(f"{name} is read as {read_as}. If a phrase looks wrong, state --encoding.", warning=True))
        return [(line, line) for line in text.splitlines() if not line.startswith("# ")]
    table = parse_table(path.read_bytes(), Path(name), Reading(["phrase"], sheet, encoding))
    table, problems = table.spelt_as(["phrase", "concept"]), Problems(name, table.notes, "read")
    if "phrase" not in table.headers:
        raise UserError(f"{name} has no column `phrase`. Name one so, or put a phrase on each line of a .txt file.")
    headers = [header for header in ("concept", "phrase") if header in table.headers]
    table.require(headers, problems)
    names, texts = (cells.rename_values(table.column(header), revived) for header in (headers[0], "phrase"))
    cells.check_cells(texts, problems)
    cells.report(names, (texts == "") & (names != ""), "A concept has no phrase", "", problems)
    problems.raise_if_any()
    for note in table.notes:
        emit(Notice(note, warning=True))
    return [(concept or text, text) for concept, text in zip(names, texts, strict=True)]
