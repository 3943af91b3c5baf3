"""Generated rows with findings, grades and embeddings, and generated DICOM files."""

import io

import numpy as np
import pandas as pd
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, SecondaryCaptureImageStorage

import cbm_jobs

FINDINGS = ["mould", "rust", "scab"]
GRADES = ["none", "mild", "moderate", "severe"]
FEATURES = [f"e{number}" for number in range(6)]


def leaves(train=300, val=120, test=120, seed=0):
    """Return rows whose six numbers show three concepts, from which the findings, the grade and the class follow."""
    random = np.random.default_rng(seed)
    count = train + val + test
    vectors = random.normal(size=(count, 6)).round(4)
    rows = pd.DataFrame(vectors, columns=FEATURES)
    rows.insert(0, "id", [f"leaf{number}" for number in range(count)])
    rows["split"] = ["train"] * train + ["val"] * val + ["test"] * test
    for column, (concept, finding, cut) in enumerate(
        zip(["fuzzy", "orange", "pitted"], FINDINGS, [0, 0.4, 0.9], strict=True)
    ):
        rows[concept] = (vectors[:, column] > cut).astype(int)
        rows[finding] = (vectors[:, column] + 0.3 * random.normal(size=count) > cut).astype(int)
    rows["grade"] = np.array(GRADES)[np.searchsorted([-1, 0, 1], vectors[:, 0] + 0.3 * random.normal(size=count))]
    rows["crop"] = np.array(["gourd", "melon", "squash"])[
        (vectors[:, :3] + 0.3 * random.normal(size=(count, 3))).argmax(1)
    ]
    rows["annotator"] = np.array(["ada", "bo", "cy"])[np.arange(count) % 3]
    return rows


def pack(rows, out, **options):
    """Pack rows of `leaves` as embeddings, and return the folder."""
    split = {"split": "split"} if "split" in getattr(rows, "columns", ()) else {}
    cbm_jobs.pack_table(rows, out, **{"image": "id", "features": "e?", "quiet": True, **split, **options})
    return out


def dicom(pixels, photometric="MONOCHROME2", bits=12, compression=None, **tags):
    """Return the bytes of a DICOM file."""
    file = Dataset()
    file.file_meta = FileMetaDataset()
    file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    file.SOPClassUID = SecondaryCaptureImageStorage
    file.set_pixel_data(np.asarray(pixels), photometric, bits)
    file.update(tags)
    if compression and compression.is_compressed:
        file.compress(compression)
    elif compression:
        file.file_meta.TransferSyntaxUID = compression
    file.save_as(content := io.BytesIO(), enforce_file_format=True)
    return content.getvalue()


def write_films(folder, patients=20, each=3):
    """Write 12-bit MONOCHROME1 films in which the left or the right half is dense, and return their rows."""
    random, rows = np.random.default_rng(0), []
    for number in range(patients * each):
        side = ["left", "right"][number % 2]
        stored = random.integers(2500, 4000, (16, 16), np.uint16)
        stored[:, 8 * (number % 2) :][:, :8] -= 2000
        patient = f"MRN-77{number // each:03d}"
        (path := folder / side / f"{number}.dcm").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(dicom(stored, "MONOCHROME1", PatientID=patient, PatientName="Quillfeather^Zed"))
        rows.append({"image": f"{side}/{number}.dcm", "side": side, "owner": patient})
    return pd.DataFrame(rows)
