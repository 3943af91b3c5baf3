"""Keeps the DICOM files of one patient in one split. The ids are only hashed and compared, and are never stored."""

from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image

from cbm_core.errors import UserError
from cbm_core.images.dicom import hashed_patient
from cbm_core.images.folders import is_dicom
from cbm_shards.packing.copies import merge_sets
from cbm_shards.packing.work import PackingWork, Read, TaskContext
from cbm_shards.parallel import run_ahead
from cbm_shards.problems import Problems

PATIENT = "patient"
FEWEST_PATIENTS = 5  # to draw splits from
IGNORING = "If the ids do not tell patients apart, add --group none."


class PatientGroups(NamedTuple):
    """The result of `group_by_patient`."""

    groups: pd.Series  # for each row
    remarks: Sequence[str] = ()
    warnings: Sequence[str] = ()


def group_by_patient(
    images: pd.Series, groups: pd.Series, splits: pd.Series | None, read: Read, work: PackingWork, problems: Problems
) -> PatientGroups:
    """Merge the groups that hold DICOM files of the same patient.

    Args:
        images: Each row's image.
        groups: Each row's group so far, or else its image.
        splits: Each row's split, if the input gives splits.
        read: Returns the file with a given name.
        work: Runs the tasks.
        problems: Collects the patients that the given splits divide.
    """
    other_formats = Image.registered_extensions()
    names = sorted(name for name in images.unique() if PurePosixPath(name).suffix.lower() not in other_formats)
    found = dict(work.run_on_images("reading patients' ids", _read_patients, names, read)) if names else {}
    hashes = [patient for start in sorted(found) for patient in found[start][PATIENT].to_pylist()]
    patients = images.astype(object).map(
        {name: patient for name, patient in zip(names, hashes, strict=True) if patient}
    )
    if not (count := patients.nunique()):
        return PatientGroups(groups)
    if count == 1:
        return PatientGroups(groups, warnings=["All DICOM files have the same patient id, so it is not used."])
    if splits is not None:
        _report_divided_patients(images, patients, splits, problems)
    elif count < FEWEST_PATIENTS and patients.notna().all():
        problems.add(f"The DICOM files are of only {count} patients, which are too few to draw splits. {IGNORING}")
    # A patient's hash names the merged group, so that its split stays the same when it gets more images.
    group_names = patients.fillna(groups.astype(str))
    merged = merge_sets(pd.factorize(group_names)[0], pd.factorize(groups)[0])
    codes, sorted_names = pd.factorize(group_names, sort=True)
    first = pd.Series(codes).groupby(merged).transform("min").to_numpy(np.int64)
    remark = f"The DICOM files are of {count:,} patients, each of whom stays in one split. {IGNORING}"
    without_id = hashes.count("")
    warnings = [f"DICOM files without a patient id: {without_id:,}."] if without_id else []
    return PatientGroups(pd.Series(sorted_names[first], groups.index), [remark], warnings)


def _report_divided_patients(images: pd.Series, patients: pd.Series, splits: pd.Series, problems: Problems) -> None:
    """Report the patients who are in two splits. They are named by their files, and not by their ids."""
    rows = pd.DataFrame({"image": images, PATIENT: patients, "split": splits}).dropna()
    rows = rows.drop_duplicates([PATIENT, "split"])
    cases = [
        " and ".join(f"{image} ({split})" for image, split in zip(found["image"], found["split"], strict=True))
        for _, found in rows[rows[PATIENT].duplicated(keep=False)].groupby(PATIENT, sort=False)
    ]
    remedy = f"That makes the scores too good, so put each patient in one. {IGNORING}"
    problems.add_cases("DICOM files of one patient are in two splits", cases, remedy=remedy)


def _read_patients(names: Sequence[str], read: Read, context: TaskContext) -> pa.Table:
    """Return each file's hashed patient id. It is empty for a DICOM file without one, and null for any other file."""

    def patient_of(name: str) -> str | None:
        try:
            content = read(name)
        except (OSError, UserError):  # packing reports it when it decodes the file
            return None
        return (hashed_patient(content) or "") if is_dicom(content) else None

    jobs = ((None, [partial(patient_of, name)]) for name in names)
    found = [patient for _, (patient,) in run_ahead(jobs, context.threads, 4 * context.threads)]
    return pa.table({PATIENT: pa.array(found, pa.string())})
