"""Reads what the user gives to `cbm concepts`: the phrases, and people's answers about their concepts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from cbm_core.errors import UserError, short_list
from cbm_core.events import Emit, Notice
from cbm_core.images.inputs import is_path
from cbm_core.schema import GROUP_SEPARATOR, Concept
from cbm_core.storage.files import PathLike, to_location
from cbm_core.storage.spreadsheets import unescape_formula
from cbm_jobs.answers.answer_tables import read_answers
from cbm_shards.format.dataset import Dataset
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import TableFile
from cbm_shards.tables.text_files import text_and_encoding

Phrases = PathLike | Sequence[str] | Mapping[str, str]  # a file, the phrases, or each concept's phrase by its name
TEXT_SUFFIXES = ("", ".txt")  # a file with any other suffix is a table
MOST_PHRASES = 10_000


class Phrase(NamedTuple):
    """A phrase, and the name of the concept that it defines. By default the name is the phrase itself."""

    concept: str
    text: str


def read_phrases(source: Phrases, sheet: str | None, encoding: str | None, emit: Emit) -> list[Phrase]:
    """Return the user's phrases in order, with their spaces tidied, and without blanks and repeats.

    Args:
        source: A text file with a phrase on each line, a table with the column `phrase` and perhaps `concept`, a list
            of phrases, or a mapping from the concepts' names to their phrases.
        sheet: The sheet to read, if the file is a workbook.
        encoding: The file's encoding. By default it is detected.
        emit: Receives notices about repeats, and about how the file was read.

    Raises:
        UserError: If there is no phrase, there are over 10,000, or one concept has two.
    """
    if isinstance(source, Mapping):
        given = [Phrase(name, text) for name, text in source.items()]
    elif is_path(source):
        name = str(source)
        if not to_location(name).is_file():
            raise UserError(f"--phrases: {name} is not a file.")
        if Path(name).suffix.lower() in TEXT_SUFFIXES:
            given = _read_text_file(name, encoding, emit)
        else:
            given = _read_phrase_table(TableFile(name, sheet, encoding), emit)
    else:
        given = [Phrase(text, text) for text in source]  # type: ignore[union-attr]

    phrases = [Phrase(" ".join(name.split()), " ".join(text.split())) for name, text in given if text.strip()]
    if not 0 < len(phrases) <= MOST_PHRASES:
        raise UserError(f"Give from 1 to {MOST_PHRASES:,} phrases. These are {len(phrases):,}.")
    first_text: dict[str, str] = {}
    if ambiguous := [name for name, text in phrases if first_text.setdefault(name, text) != text]:
        raise UserError(f"These concepts have two phrases: {short_list(ambiguous)}. Keep one of each.")
    if repeats := [phrase.text for phrase, count in Counter(phrases).items() if count > 1]:
        emit(Notice(f"These phrases are given twice, and count once: {short_list(repeats)}."))
    return list(dict.fromkeys(phrases))


def _read_text_file(name: str, encoding: str | None, emit: Emit) -> list[Phrase]:
    """Read a phrase from each line. A line that starts with "# " is a comment."""
    text, used_encoding = text_and_encoding(to_location(name).read_bytes(), Path(name), encoding)
    if not (encoding or used_encoding.lower().startswith("utf")):
        emit(Notice(f"{name} is read as {used_encoding}. If a phrase looks wrong, state --encoding.", warning=True))
    return [Phrase(line, line) for line in text.splitlines() if not line.startswith("# ")]


def _read_phrase_table(file: TableFile, emit: Emit) -> list[Phrase]:
    """Return a phrase for each row of `file`, named by its column `concept` or else by its own text.

    Raises if a row has a name and no phrase. `emit` gets the warnings of the table's reader.
    """
    table = file.read(["phrase"]).with_headers_matching(["phrase", "concept"])
    if "phrase" not in table.headers:
        raise UserError(f"{file.name} has no column `phrase`. Add one, or put a phrase on each line of a .txt file.")
    problems = Problems(file.name, table.notes, "read")
    has_names = "concept" in table.headers
    table.require(["concept", "phrase"] if has_names else ["phrase"], problems)
    texts = cells.rename_values(table.column("phrase"), unescape_formula)
    names = cells.rename_values(table.column("concept"), unescape_formula) if has_names else texts
    cells.check_cells(texts, problems)
    cells.report_rows(names, (texts == "") & (names != ""), "A concept has no phrase", "", problems)
    problems.raise_if_any()
    for note in table.notes:
        emit(Notice(note, warning=True))
    return [Phrase(name or text, text) for name, text in zip(names, texts, strict=True)]


def read_known_answers(dataset: Dataset, names: Sequence[str], file: TableFile | None, emit: Emit) -> pd.DataFrame:
    """Gather people's answers about the phrases' concepts, from the data set itself and from a table.

    Args:
        dataset: The data set, which may have values for some of the concepts already.
        names: The concepts' names.
        file: A table of further answers, if there is one.
        emit: Receives warnings about the table.

    Returns:
        A column for each concept and a row for each image that has any answer, indexed by the image's name. A cell
        is the share of the answers that say yes, or NaN.

    Raises:
        UserError: If the data has a concept of one of these names that is not binary.
    """
    concepts = dataset.schema.concepts
    if not_binary := [concept.name for concept in concepts if concept.name in names and concept.kind != "binary"]:
        raise UserError(
            f"A phrase gives yes or no, and these concepts of the data are of other kinds: {short_list(not_binary)}."
        )
    tables = [pd.DataFrame(columns=names, dtype="float32")]
    if positions := {concept.name: position for position, concept in enumerate(concepts) if concept.name in names}:
        for part, split in dataset.parts().values():
            values = part.samples(split).annotations.concepts[:, list(positions.values())]
            tables.append(pd.DataFrame(values, part.row_images(split).to_pylist(), list(positions)).dropna(how="all"))
    if file is not None:
        asked = [Concept(name=name, kind="binary", group=name.partition(GROUP_SEPARATOR)[0]) for name in names]
        table = read_answers(file, asked, dataset.all_image_names(), emit)
        tables.append(pd.DataFrame(table.answers.codes.numpy(), table.images, names))
    return pd.concat(tables).astype("float32").groupby(level=0).mean().dropna(how="all")
