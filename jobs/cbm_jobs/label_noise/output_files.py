"""Writes the CSV files of `cbm audit`, `cbm consensus` and `cbm clean`, and never over a person's work.

A table that may be written again has a hidden file beside it, with its checksum. A table that differs from that
checksum has been edited, or is not ours, and is not replaced.
"""

from pathlib import Path

import pandas as pd

from cbm_core.errors import UserError
from cbm_core.storage.files import Location, atomic, file_checksum, write_text
from cbm_core.storage.spreadsheets import RowsEndingInLineFeeds, inert

REVIEWED = "reviewed"
SPOT_CHECK = "spot_check"


def write_table(path: Location, rows: pd.DataFrame) -> None:
    """Write `rows` into a folder that we have just made."""
    with atomic(path) as scratch:
        _write_csv(scratch, rows)


def replace_table(path: Location, rows: pd.DataFrame, kind: str) -> None:
    """Write `rows` to a path that the user chose. `kind` names the table in a refusal, as in "an audit"."""
    with atomic(path) as scratch:
        _write_csv(scratch, rows)
        check_destination(path, kind)  # at the last moment, since a person may have saved it while we worked
        # The old checksum stays valid, in case we are stopped before the table is in place.
        checksums = [file_checksum(file) for file in (scratch, path) if file.is_file()]
        write_text(_checksum_file(path), "\n".join(checksums) + "\n")


def is_replaceable(path: Location) -> bool:
    """True if nothing is there, or a table just as we wrote it."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. --out names the CSV file to write.")
    if not (path.is_file() and path.stat().st_size):
        return True
    checksums = _checksum_file(path)
    return checksums.is_file() and file_checksum(path).encode() in checksums.read_bytes().split()


def check_destination(path: Location, kind: str) -> None:
    if not is_replaceable(path):
        raise UserError(
            f"{path} exists, and is not {kind} as it was written, so it may hold a person's work. "
            "Choose another --out, or remove it."
        )


def _checksum_file(path: Location) -> Location:
    return path.parent / f".{path.name}.sha256"


def _write_csv(path: Path, rows: pd.DataFrame) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        texts = {name: rows[name].map(inert, na_action="ignore") for name in rows.select_dtypes("category")}
        rows.assign(**texts).to_csv(RowsEndingInLineFeeds(file), index=False, lineterminator="\r\n")
