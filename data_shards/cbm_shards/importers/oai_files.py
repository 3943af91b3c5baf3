"""Reads the Osteoarthritis Initiative's tables of readings and its X-rays, in the layout of its release."""

import io
import re
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cbm_core.errors import UserError, short_list
from cbm_core.images.decoding import decode
from cbm_core.images.folders import is_dicom
from cbm_core.images.validation import validate_image
from cbm_core.images.viewing import UnusableImage
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import TextTable, read_table

VISITS = ("00", "01", "03", "05", "06")
READING_PROJECT = 15
SERIES = "Bilateral PA Fixed Flexion Knee"
IMAGE_SIZE = 512


def read_grades(table: TextTable, names: list[str], visit: str, problems: Problems) -> pd.DataFrame:
    """Parse columns of grades. A cell is `2` or `2: Moderate`. A missing one is blank, or begins with a dot.

    Args:
        table: One visit's readings.
        names: The release's names of the columns, without the visit's prefix.
        visit: The visit's number, such as "00".
        problems: Collects the cells that are not grades.

    Returns:
        A column of floats for each name, with NaN for a missing grade.
    """
    columns = {name: _strip_value_labels(find_column(table, name, visit, problems.origin)) for name in names}
    return pd.DataFrame(
        {name: cells.parse_numbers(text, "", problems, expected="a grade") for name, text in columns.items()}
    )


def find_column(table: TextTable, name: str, visit: str, origin: str) -> pd.Series:
    """Return a column, whatever the case of its header, and with or without the visit's prefix such as V00.

    Args:
        table: The table.
        name: The column's name in upper case.
        visit: The visit's number.
        origin: The table's name, for the error if there is not exactly one such column.
    """
    found = [header for header in table.headers if header.upper() in (name, f"V{visit}{name}")]
    if len(found) != 1:
        raise UserError(f"{origin} must have one column {name}, and has {len(found)}.")
    return table.column(found[0])


def _strip_value_labels(text: pd.Series) -> pd.Series:
    """Turn a cell such as `2: Moderate` into `2`, and one such as `.: Missing` into an empty cell."""
    return cells.rename_values(text, lambda cell: "" if re.match(r"\.(?!\d)", cell) else cell.partition(":")[0].strip())


def read_release(root: Path, grades: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """Read the release in the folder `root`, with the columns named in `grades`.

    Returns:
        A row for each knee and visit of reading project 15, with its patient, barcode, side, image name, grades and
        DICOM files. Then the warnings.
    """
    text_files = [path for path in root.rglob("*") if path.suffix.lower() in (".txt", ".csv")]
    parts = []
    absent = []
    for visit in VISITS:
        paths = [path for path in text_files if path.name.lower() == f"kxr_sq_bu{visit}.txt"]
        if len(paths) > 1:
            raise UserError(f"Visit {visit} has several tables of readings: {short_list(map(str, paths))}. Keep one.")
        if paths:
            parts.append(_read_visit(paths[0], visit, grades))
        else:
            absent.append(f"kxr_sq_bu{visit}.txt")
    if not parts:
        raise UserError(f"{root} holds none of OAI's tables of readings, such as {absent[0]}.")
    knees = pd.concat(parts, ignore_index=True)
    files = _index_dicom_files([path for path in text_files if path.name.lower() == "contents.csv"])
    keys = zip(knees["patient"], knees["barcode"].str[-7:].str.zfill(7), strict=True)
    knees["files"] = [files.get((patient, barcode)) or files.get(("", barcode), []) for patient, barcode in keys]
    with_file = knees.explode("files").dropna(subset="files")
    if len(shared := with_file["image"][with_file.duplicated(["files", "side"], keep=False)]):
        raise UserError(
            f"The last seven digits of their barcodes give these knees the same X-ray: {short_list(shared)}."
        )
    return knees, [f"Of the paper's five visits, these tables are absent: {short_list(absent)}."] if absent else []


def _read_visit(path: Path, visit: str, grades: list[str]) -> pd.DataFrame:
    """Return a row for each knee of the reading project in one visit's table."""
    table = read_table(path)
    problems = Problems(str(path))
    knees = read_grades(table, ["SIDE", "READPRJ", *grades], visit, problems)
    knees["patient"] = find_column(table, "ID", visit, str(path)).astype(str)
    knees["barcode"] = _strip_value_labels(find_column(table, "BARCDBU", visit, str(path))).astype(str).replace("T", "")
    knees = knees[knees["READPRJ"] == READING_PROJECT]
    side = knees["SIDE"].map({1: "right", 2: "left"})
    cells.report_rows(knees["SIDE"].astype(str), side.isna(), "SIDE is not 1 or 2", "", problems)
    knees = knees.assign(side=side, image=knees["patient"] + f"-V{visit}-" + side.fillna(""))
    cells.report_rows(knees["image"], knees["image"].duplicated(), "A knee is read twice", "", problems)
    problems.raise_if_any()
    return knees.drop(columns=["SIDE", "READPRJ"])


def _index_dicom_files(listings: list[Path]) -> dict[tuple[str, str], list[Path]]:
    """Return the X-rays in the contents.csv `listings`, by patient (or "") and the last 7 digits of the barcode."""
    files: dict[tuple[str, str], list[Path]] = {}
    for listing in listings:
        table = read_table(listing)
        columns = (find_column(table, name, "", str(listing)) for name in ("FOLDER", "BARCODE", "SERIESDESCRIPTION"))
        has_patients = "PARTICIPANTID" in map(str.upper, table.headers)
        patients = find_column(table, "PARTICIPANTID", "", str(listing)) if has_patients else [""] * len(table.cells)
        for patient, folder, barcode, series in zip(patients, *columns, strict=True):
            if series.casefold() == SERIES.casefold():
                found = (listing.parent / folder.replace("\\", "/")).glob("[!.]*")
                known = files.setdefault((patient, barcode[-7:].zfill(7)), [])
                known += sorted(path for path in found if path not in known and _is_dicom(path))
    return files


def _is_dicom(path: Path) -> bool:
    """Return True for a file that ends in .dcm, or has only digits in its name as in the release."""
    return path.is_file() and (path.suffix.lower() == ".dcm" or path.name.replace(".", "").isdecimal())


def knee_png(path: Path, side: str | None) -> bytes:
    """Return one knee of the X-ray in `path` as a 16-bit PNG of 512 × 512, whose brightest pixel is white.

    `side` is "left" or "right", or empty for an image that is already cropped to one knee.
    """
    content = path.read_bytes()
    if is_dicom(content) or _is_dicom(path):
        pixels = _dicom_pixels(content)
    else:
        stored = validate_image(content)
        pixels = decode(stored.content, stored.height_offset, stored.orientation).mean(2, dtype=np.float32)
    half = pixels.shape[1] // 2
    if side:  # an X-ray is shown as if facing the patient; the left knee is mirrored to look like a right one
        pixels = pixels[:, :half] if side == "right" else pixels[:, ::-1][:, :half]
    small = cv2.resize(np.ascontiguousarray(pixels), (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_AREA)
    if not small.max() > 0:
        raise UnusableImage("it is all black")
    return cv2.imencode(".png", (small / small.max() * 65535).clip(0).round().astype(np.uint16))[1].tobytes()


def _dicom_pixels(content: bytes) -> NDArray[np.float32]:
    """Return a DICOM file's pixels as (height, width), with higher values for brighter pixels."""
    import pydicom  # slow to import

    try:
        dicom = pydicom.dcmread(io.BytesIO(content))
        pixels = dicom.pixel_array.astype(np.float32)
    except Exception as error:  # pydicom and its decoders raise many unrelated types
        raise UnusableImage(f"its DICOM cannot be read ({error})") from None
    if pixels.ndim != 2:
        raise UnusableImage("its DICOM is not one greyscale frame")
    return pixels.max() - pixels if dicom.PhotometricInterpretation == "MONOCHROME1" else pixels
