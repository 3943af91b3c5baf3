"""Imports the knee X-rays of the Osteoarthritis Initiative, prepared as in appendix A.1 of Koh et al. 2020.

- The label is the Kellgren-Lawrence grade with 0 and 1 merged, as a real value from 0 to 3.
- The concepts are the grades of the findings, rounded down. One is left out if 95% of the training rows agree in it.
- The splits are drawn by patient, before any knee is left out.

The release's format is taken from third parties' descriptions, and is tested only on generated files.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from cbm_core.errors import UserError, short_list
from cbm_shards.format.source import Source, concept_column, fit_schema
from cbm_shards.importers import oai_files
from cbm_shards.packing.splits import draw_splits
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.file_trees import file_tree
from cbm_shards.tables.image_paths import find_image_files
from cbm_shards.tables.table_files import read_table
from cbm_shards.tables.text_files import decode_text

GRADE = "XRKL"  # the release's name for the Kellgren-Lawrence grade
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
MOST_COMMON_SHARE = 0.95
BYTES_PER_IMAGE = 400_000  # an estimate of a PNG's size, for planning the shards


@dataclass(frozen=True)
class OaiOptions:
    """The options of `pack_oai`, which explains them."""

    exclude: Path | None = None
    val_fraction: float = 0.1  # the paper's shares
    test_fraction: float = 0.31
    allow_missing: bool = False
    seed: int = 0


def import_oai(source: Path, options: OaiOptions) -> Source:
    """Import the knees in `source`, which is the release's folder or a table of cropped knees, as `options` say."""
    if source.is_dir():
        knees, warnings = oai_files.read_release(source, [GRADE, *CONCEPTS])
    else:
        knees, warnings = _read_cropped_knees(source)
    codes = [code for code in CONCEPTS if code in knees]
    for code, highest in {GRADE: 4, **dict.fromkeys(codes, 3)}.items():
        whole = knees[code] if code == GRADE else np.floor(knees[code])
        if len(wrong := knees["image"][~whole.isin(range(highest + 1)) & whole.notna()]):
            raise UserError(f"{code} must be a grade from 0 to {highest}, and is not for {short_list(wrong)}.")
    _fill_unassessed(knees, codes)
    knees["label"] = (knees[GRADE] - 1).clip(lower=0)
    # Drawn before any knee is left out, so that another --exclude moves no patient from train to test.
    shares = {"val": options.val_fraction, "test": options.test_fraction}
    knees["split"] = draw_splits(knees["patient"], knees["label"].fillna(0), shares, options.seed)
    knees = _drop_unusable_knees(knees, options, warnings)

    rows = knees[["image", "label", "split"]].astype({"image": "category"})
    grades = np.floor(knees[codes]).rename(columns=CONCEPTS)  # a fraction marks a change over time, not a grade
    train = grades[rows["split"] == "train"]
    sparse = [name for name in grades if not train[name].value_counts(normalize=True).max() < MOST_COMMON_SHARE]
    if sparse:
        warnings.append(f"Left out, as they are blank or alike in 95% of the training rows: {short_list(sparse, 18)}.")
    grades = grades.drop(columns=sparse)
    rows = rows.join(grades.rename(columns=concept_column))
    schema = fit_schema(rows, "KLG", dict.fromkeys(grades.columns, "real"), {})
    # The paper's λ weighs concepts against an unscaled squared error of the grade.
    schema = schema.model_copy(update={"label": schema.label.model_copy(update={"std": 1.0})})
    file_and_side = {knee.image: (knee.files[0], knee.side) for knee in knees.itertuples()}
    return Source(
        rows,
        schema,
        lambda name: oai_files.knee_png(*file_and_side[name]),
        len(rows) * BYTES_PER_IMAGE,
        tuple(warnings),
        groups=knees["patient"],
    )


def _read_cropped_knees(path: Path) -> tuple[pd.DataFrame, list[str]]:
    """Read a table of cropped knees, and return the same rows and warnings as `oai_files.read_release`."""
    table = read_table(path)
    problems = Problems(str(path))
    table = replace(table, headers=[re.sub(r"(?i)^V\d\d(?=XR)", "", header) for header in table.headers])
    headers = {header.upper() for header in table.headers}
    unused = [header for header in table.headers if header.upper() not in ("", "ID", "IMAGE", GRADE, *CONCEPTS)]
    warnings = []
    if unused:
        warnings.append(
            f"Not read: {short_list(unused)}. Splits are drawn by patient, and concepts have names such as XROSFM."
        )
    knees = oai_files.read_grades(table, [GRADE, *(code for code in CONCEPTS if code in headers)], "", problems)
    patients = oai_files.find_column(table, "ID", "", str(path))
    cells.report_rows(patients, patients == "", "ID is blank", "", problems)
    cells.check_spellings(patients, problems)
    image_column = oai_files.find_column(table, "IMAGE", "", str(path))
    images = find_image_files(image_column, file_tree(path.parent), problems).names.astype(str)
    cells.report_rows(images, images.duplicated(), "An image is listed twice", "", problems)
    problems.raise_if_any()
    files = [[path.parent / name] for name in images]
    return knees.assign(patient=patients.astype(str), image=images, barcode=images, side="", files=files), warnings


def _fill_unassessed(knees: pd.DataFrame, codes: list[str]) -> None:
    """Set to 0, in place, the findings that were not assessed because the patient never reached grade 2.

    For such patients the study assessed only joint space narrowing.
    """
    was_never_read = ~(knees.groupby("patient")[GRADE].transform("max") >= 2)
    for code in codes:
        if not code.startswith("XRJS"):
            knees.loc[was_never_read & knees[code].isna(), code] = 0.0


def _drop_unusable_knees(knees: pd.DataFrame, options: OaiOptions, warnings: list[str]) -> pd.DataFrame:
    """Return the knees that are not excluded and have a grade and an X-ray. Add the others to `warnings`."""

    def drop(is_dropped: pd.Series, reason: str) -> pd.DataFrame:
        if is_dropped.any():
            warnings.append(
                f"{is_dropped.sum():,} knees are left out {reason}: {short_list(knees['image'][is_dropped], 3)}."
            )
        return knees[~is_dropped]

    if options.exclude:
        knees = drop(_mark_excluded(knees, options.exclude, warnings), "as listed")
    knees = drop((knees["barcode"] == "") | knees[GRADE].isna(), "since they have no barcode or no grade")
    counts = knees["files"].map(len)
    if (counts > 1).any():
        several = short_list(knees["barcode"][counts > 1].unique())
        raise UserError(f"These barcodes have several X-rays: {several}. Remove the spare ones, or --exclude them.")
    if (counts == 0).any() and not options.allow_missing:
        raise UserError(
            f"{(counts == 0).sum():,} knees have no X-ray in any contents.csv: "
            f"{short_list(knees['image'][counts == 0])}. To pack the others, pass --allow-missing."
        )
    knees = drop(counts == 0, "since they have no X-ray")
    if knees.empty:
        raise UserError(" ".join(["No knee is left to pack.", *warnings]))
    return knees


def _mark_excluded(knees: pd.DataFrame, path: Path, warnings: list[str]) -> pd.Series:
    """Mark the knees whose patient, barcode or image is in the first cell of a line of the file `path`.

    Leading zeros are ignored, since a spreadsheet drops them.
    """
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    lines = (re.split(r"[,;\t]", line)[0].strip(' "') for line in decode_text(path.read_bytes(), path).splitlines())
    listed = {line.lstrip("0"): line for line in lines if line.lstrip("0")}
    names = knees[["patient", "barcode", "image"]].apply(lambda column: column.str.lstrip("0"))
    known = set(names.to_numpy().ravel())
    unknown = [line for name, line in listed.items() if name not in known]
    if unknown and len(unknown) == len(listed):
        raise UserError(f"No line of {path} names a patient, barcode or image: {short_list(unknown)}.")
    if unknown:
        warnings.append(f"These lines of {path.name} name no patient, barcode or image: {short_list(unknown)}.")
    return names.isin(list(listed)).any(axis=1)
