"""Writes the CSV files of `cbm audit`, `cbm consensus` and `cbm clean`, and never over a person's work.

A table that may be written again has a hidden file beside it, which holds its checksum. A table with another checksum
has been edited, or was not written by cbm, and is not replaced.
"""

from pathlib import Path

import pandas as pd

from cbm_core.storage.files import Location, atomic_write, file_checksum, write_text
from cbm_core.storage.overwriting import check_replaceable, has_checksum, is_replaceable
from cbm_core.storage.spreadsheets import LineFeedWriter, escape_formula

REVIEWED = "reviewed"  # the column for a person's verdicts
SPOT_CHECK = "spot_check"  # the column that numbers the rows of the random sample


def write_table(path: Location, rows: pd.DataFrame) -> None:
    """Write `rows` as CSV to `path`, without any check. Use it only in a folder that the job has just made."""
    with atomic_write(path) as scratch:
        _write_csv(scratch, rows)


def replace_table(path: Location, rows: pd.DataFrame, kind: str) -> None:
    """Write a CSV file and its checksum, unless that would destroy a person's work.

    Args:
        path: The file that the user chose.
        rows: The table. Its text must be in columns of the type `category`, which are escaped for spreadsheets.
        kind: What the table is, for the message, such as "an audit".

    Raises:
        UserError: If `path` holds an edited table, or some other file.
    """
    with atomic_write(path) as scratch:
        _write_csv(scratch, rows)
        check_table_replaceable(path, kind)  # at the last moment, since a person may have saved it during the job
        # The old checksum stays valid, in case the job is stopped before the new table is in place.
        checksums = [file_checksum(file) for file in (scratch, path) if file.is_file()]
        write_text(_checksum_path(path), "\n".join(checksums) + "\n")


def is_table_replaceable(path: Location) -> bool:
    """Return True if `path` holds nothing, or a table exactly as `replace_table` wrote it."""
    return is_replaceable(path, _is_unchanged)


def check_table_replaceable(path: Location, kind: str) -> None:
    """Raise a `UserError` if `path` may hold a person's work. The message calls the table `kind`, as in "an audit"."""
    check_replaceable(path, kind, _is_unchanged)


def _is_unchanged(path: Location) -> bool:
    """Return True if the table at `path` has one of the checksums that are stored beside it."""
    checksums = _checksum_path(path)
    return checksums.is_file() and has_checksum(path, checksums.read_bytes().decode(errors="replace").split())


def _checksum_path(path: Location) -> Location:
    return path.parent / f".{path.name}.sha256"


def _write_csv(path: Path, rows: pd.DataFrame) -> None:
    """Write `rows` as UTF-8, with any text escaped that a spreadsheet would run as a formula."""
    escaped = {name: rows[name].map(escape_formula, na_action="ignore") for name in rows.select_dtypes("category")}
    with path.open("w", encoding="utf-8", newline="") as file:
        rows.assign(**escaped).to_csv(LineFeedWriter(file), index=False, lineterminator="\r\n")
