"""The CSV files that `cbm audit` and `cbm consensus` write."""

import pandas as pd

from cbm_core.errors import UserError
from cbm_core.storage.files import Location, atomic, local_copy
from cbm_core.storage.spreadsheets import RowsEndingInLineFeeds, inert

REVIEWED = "reviewed"
OURS = set(b"image label concept value suggested score annotator confidence split labels agreeing reviewed".split())


def write_table(path: Location, rows: pd.DataFrame) -> None:
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        texts = {name: rows[name].map(inert, na_action="ignore") for name in rows.select_dtypes("category")}
        rows.assign(**texts).to_csv(RowsEndingInLineFeeds(file), index=False, lineterminator="\r\n")


def check_destination(path: Location, columns: list[str], kind: str) -> None:
    """An earlier table may be replaced, but not the table of labels by a slip, nor a person's review."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. --out names the CSV file to write.")
    if not (path.is_file() and path.stat().st_size):
        return
    with local_copy(path) as copy, copy.open("rb") as file:
        header = file.readline(200).removesuffix(b"\n").split(b",")
        is_ours = header[: len(columns)] == [name.encode() for name in columns] and set(header) <= OURS
        if not is_ours:
            raise UserError(f"{path} exists, and is not {kind} as it was written. Choose another --out.")
        if (
            header[-1] == REVIEWED.encode()
            and pd.read_csv(copy, usecols=[REVIEWED], dtype=str, na_filter=False, encoding="latin-1")[REVIEWED].any()
        ):
            raise UserError(f"{path} holds a person's review, in its column {REVIEWED}. Choose another --out.")
