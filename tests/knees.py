"""Generates an OAI release in the real format, with invented patients. The images show the grades, with noise."""

import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ComputedRadiographyImageStorage, ExplicitVRLittleEndian

COMMON = ["XROSFM", "XRSCFM", "XRJSM", "XROSTM", "XRSCTM", "XROSFL", "XRSCFL", "XRJSL", "XROSTL", "XRSCTL"]
RARE = ["XRCYFM", "XRCHM", "XRCYTM", "XRATTM", "XRCYFL", "XRCHL", "XRCYTL", "XRATTL"]
SERIES = "Bilateral PA Fixed Flexion Knee"


def write_dicom(path, pixels, inverted=False):
    dicom = Dataset()
    dicom.file_meta = FileMetaDataset()
    dicom.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dicom.SOPClassUID = ComputedRadiographyImageStorage
    stored = (pixels.max() - pixels if inverted else pixels).astype(np.uint16)
    dicom.set_pixel_data(stored, "MONOCHROME1" if inverted else "MONOCHROME2", 16)
    path.parent.mkdir(parents=True)
    dicom.save_as(path, enforce_file_format=True)


def draw_knee(random, grades):
    """Return pixels with a band for each grade, a black row, and a white outer edge."""
    bands = 4000 + 5000 * (np.array(grades) + random.normal(0, 0.7, len(grades))).clip(-0.7, 5)
    pixels = np.repeat(bands, 4)[:, None] + np.arange(32)
    pixels[0], pixels[:, :4] = 0, 40_000
    return pixels


def write_release(root, patients):
    """Write a release to `root`, and return each knee's true KL grade and ten concept grades, by image name."""
    random = np.random.default_rng(0)
    truth = {}
    for visit, labelled in (("00", True), ("03", False)):
        header = ["ID", "SIDE", "READPRJ", *(f"V{visit}{name}" for name in ["BARCDBU", "XRKL", *COMMON, *RARE])]
        lines = ["|".join(header) if labelled else "|".join(header).lower()]
        folder = root / f"visit{visit}"
        contents = ["Folder,ParticipantID,StudyDate,Barcode,SeriesDescription"]
        for number in range(patients):
            patient = str(1000000 + number)
            barcode = f"01660{visit}{number:05d}"
            knees = []
            for code, side in ((1, "Right"), (2, "Left")):
                grades = random.integers(0, 4, 10).tolist() if number else [0] * 10
                kl = 1 + (grades[0] + grades[2] + 1) // 2 if number else code - 1
                truth[f"{patient}-V{visit}-{side.lower()}"] = kl, grades
                knees.append(draw_knee(random, grades))
                cells = [f"{grade}: {grade}" if labelled else str(grade) for grade in grades]
                narrowing = COMMON.index("XRJSM")
                cells[narrowing] = str(grades[narrowing] + 0.4)
                if not number:  # never had arthritis, so only narrowing was read
                    cells = [
                        cell if "XRJS" in name else ".: Missing Form/Incomplete Workbook"
                        for name, cell in zip(COMMON, cells, strict=True)
                    ]
                start = [patient, f"{code}: {side}" if labelled else str(code)]
                lines.append("|".join([*start, "15", barcode, str(kl), *cells, *["0"] * 7, ".A"]))
                lines.append("|".join([*start, "37", barcode, "4", *["3"] * 18]))  # another reading project
            write_dicom(
                folder / f"0.C.2/{patient}/{barcode[-8:]}/001", np.hstack([knees[0], knees[1][:, ::-1]]), number == 1
            )
            contents.append(f"0.C.2/{patient}/{barcode[-8:]},{patient},20050101,{barcode[-8:].lstrip('0')},{SERIES}")
            contents.append(f"0.C.2/{patient}/hand,{patient},20050101,{barcode[-8:]},PA Right Hand")
        lines.append("|".join(["1999998", "1", "15", "T", "2", *["0"] * 18]))
        lines.append("|".join(["1999999", "1", "15", "016609999999", "", *["0"] * 18]))
        (folder / "contents.csv").write_text("\n".join(contents))
        (root / (f"kxr_sq_bu{visit}.txt" if labelled else f"KXR_SQ_BU{visit}.txt")).write_text("\r\n".join(lines))
    return truth
