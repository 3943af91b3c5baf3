"""Knee X-rays of the Osteoarthritis Initiative, prepared as in appendix A.1 of Koh et al. 2020."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from cbm_core.errors import UserError, some
from cbm_shards.format.source import Source, concept_column, fit_schema
from cbm_shards.importers import oai_files
from cbm_shards.packing.splits import draw_splits
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.image_paths import image_paths
from cbm_shards.tables.table_files import read_table
from cbm_shards.tables.text_files import decode_text

GRADE = "XRKL"
FINDINGS = {
    "XROSF": "osteophytes_femur",
    "XRSCF": "sclerosis_femur",
    "XRJS": "joint_space_narrowing",
    "XROST": "osteophytes_tibia",
    "XRSCT": "sclerosis_tibia",
    "XRCYF": "cysts_femur",
    "XRCH": "chondrocalcinosis",
    "XRCYT": "cysts_tibia",
    "XRATT": "attrition_tibia",
}
CONCEPTS = {
    code + letter: f"{finding}_{compartment}"
    for letter, compartment in (("M", "medial"), ("L", "lateral"))
    for code, finding in FINDINGS.items()
}
SPARSE = 0.95
BYTES_PER_IMAGE = 400_000


@dataclass(frozen=True)
class OaiOptions:
    exclude: Path | None = None
    val_fraction: float = 0.1  # the paper's shares
    test_fraction: float = 0.31
    allow_missing: bool = False
    seed: int = 0


def import_oai(source: Path, options: OaiOptions) -> Source:
    """`source` is the release's folder, or a table of knees that are already cropped."""
    knees, notes = oai_files.read_release(source, [GRADE, *CONCEPTS]) if source.is_dir() else _read_crops(source)
    codes = [code for code in CONCEPTS if code in knees]
    for code, highest in {GRADE: 4, **dict.fromkeys(codes, 3)}.items():
        whole = knees[code] if code == GRADE else np.floor(knees[code])
        if len(wrong := knees["image"][~whole.isin(range(highest + 1)) & whole.notna()]):
            raise UserError(f"{code} must be a grade from 0 to {highest}, and is not for {some(wrong)}.")
    _fill_unassessed(knees, codes)
    knees["label"] = (knees[GRADE] - 1).clip(lower=0)
    # Drawn before any knee is left out, so that another --exclude moves no patient from train to test.
    shares = {"val": options.val_fraction, "test": options.test_fraction}
    knees["split"] = draw_splits(knees["patient"], knees["label"].fillna(0), shares, options.seed)
    knees = _usable(knees, options, notes)

    rows = knees[["image", "label", "split"]].astype({"image": "category"})
    grades = np.floor(knees[codes]).rename(columns=CONCEPTS)  # a fraction marks a change over time, not a grade
    train = grades[rows["split"] == "train"]
    sparse = [name for name in grades if not train[name].value_counts(normalize=True).max() < SPARSE]
    if sparse:
        notes.append(f"Left out, as they are blank or alike in 95% of the training rows: {some(sparse, 18)}.")
    grades = grades.drop(columns=sparse)
    rows = rows.join(grades.rename(columns=concept_column))
    schema = fit_schema(rows, "KLG", dict.fromkeys(grades.columns, "real"), {})
    # The paper's λ weighs concepts against an unscaled squared error of the grade.
    schema = schema.model_copy(update={"label": schema.label.model_copy(update={"std": 1.0})})
    where = {knee.image: (knee.files[0], knee.side) for knee in knees.itertuples()}
    return Source(
        rows,
        schema,
        lambda name: oai_files.knee_png(*where[name]),
        len(rows) * BYTES_PER_IMAGE,
        tuple(notes),
        groups=knees["patient"],
    )


def _read_crops(path: Path) -> tuple[pd.DataFrame, list[str]]:
    table, problems = read_table(path), Problems(str(path))
    table = replace(table, headers=[re.sub(r"(?i)^V\d\d(?=XR)", "", header) for header in table.headers])
    headers = {header.upper() for header in table.headers}
    unused = [header for header in table.headers if header.upper() not in ("", "ID", "IMAGE", GRADE, *CONCEPTS)]
    notes = (
        [f"Not read: {some(unused)}. Splits are drawn by patient, and concepts have names such as XROSFM."]
        if unused
        else []
    )
    knees = oai_files.read_grades(table, [GRADE, *(code for code in CONCEPTS if code in headers)], "", problems)
    patients = oai_files.column(table, "ID", "", str(path))
    cells.report(patients, patients == "", "ID is blank", "", problems)
    cells.check_spellings(patients, problems)
    images = image_paths(oai_files.column(table, "IMAGE", "", str(path)), path.parent, problems, "")[0].astype(str)
    cells.report(images, images.duplicated(), "An image is listed twice", "", problems)
    problems.raise_if_any()
    files = [[path.parent / name] for name in images]
    return knees.assign(patient=patients.astype(str), image=images, barcode=images, side="", files=files), notes


def _fill_unassessed(knees: pd.DataFrame, codes: list[str]) -> None:
    """Only narrowing was read for people who never had a grade of 2 in either knee. The rest counts as absent."""
    was_never_read = ~(knees.groupby("patient")[GRADE].transform("max") >= 2)
    for code in codes:
        if not code.startswith("XRJS"):
            knees.loc[was_never_read & knees[code].isna(), code] = 0.0


def _usable(knees: pd.DataFrame, options: OaiOptions, notes: list[str]) -> pd.DataFrame:
    def drop(is_dropped: pd.Series, reason: str) -> pd.DataFrame:
        if is_dropped.any():
            notes.append(f"{is_dropped.sum():,} knees are left out {reason}: {some(knees['image'][is_dropped], 3)}.")
        return knees[~is_dropped]

    if options.exclude:
        knees = drop(_listed(knees, options.exclude, notes), "as listed")
    knees = drop((knees["barcode"] == "") | knees[GRADE].isna(), "for want of a barcode or a grade")
    counts = knees["files"].map(len)
    if (counts > 1).any():
        several = some(knees["barcode"][counts > 1].unique())
        raise UserError(f"These barcodes have several X-rays: {several}. Remove the spare ones, or --exclude them.")
    if (counts == 0).any() and not options.allow_missing:
        raise UserError(
            f"{(counts == 0).sum():,} knees have no X-ray in any contents.csv: {some(knees['image'][counts == 0])}. "
            "To pack the others, pass --allow-missing."
        )
    knees = drop(counts == 0, "for want of an X-ray")
    if knees.empty:
        raise UserError(" ".join(["No knee is left to pack.", *notes]))
    return knees


def _listed(knees: pd.DataFrame, path: Path, notes: list[str]) -> pd.Series:
    """By each line's first cell. A spreadsheet drops a barcode's leading zero."""
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    lines = (re.split(r"[,;\t]", line)[0].strip(' "') for line in decode_text(path.read_bytes(), path).splitlines())
    listed = {line.lstrip("0"): line for line in lines if line.lstrip("0")}
    names = knees[["patient", "barcode", "image"]].apply(lambda column: column.str.lstrip("0"))
    known = set(names.to_numpy().ravel())
    unknown = [line for name, line in listed.items() if name not in known]
    if unknown and len(unknown) == len(listed):
        raise UserError(f"No line of {path} names a patient, barcode or image: {some(unknown)}.")
    if unknown:
        notes.append(f"These lines of {path.name} name no patient, barcode or image: {some(unknown)}.")
    return names.isin(list(listed)).any(axis=1)
