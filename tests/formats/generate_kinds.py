"""Writes data sets and models with findings, grades and embeddings, an export, and packed DICOM, in today's formats.

Run: PYTHONPATH=tests python tests/formats/generate_kinds.py tests/formats/kinds-vN. Never rewrite an earlier folder.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import cbm_jobs
import kinds

LABELS = {
    "findings": {"label": kinds.FINDINGS, "multi_label": True},
    "grades": {"label": "grade", "grades": kinds.GRADES},
}


def main(out):
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        rows = kinds.leaves(60, 40, 8)
        rows.assign(rust=rows["rust"].mask(rows.index % 7 == 0).astype("Int64")).to_csv("rows.csv", index=False)
        rows[-8:].to_csv("new.csv", index=False)
        for name, label in LABELS.items():
            kinds.pack("rows.csv", f"{name}-data", **label, concepts=["fuzzy", "orange", "pitted"], split="split")
            cbm_jobs.train(None, f"{name}-data", name)
            shutil.rmtree(f"{name}/stages")
            record = Path(name, "run.json")  # nothing of the machine that wrote it
            neutral = {"environment": {}, "data": f"{name}-data", "stages": None}
            record.write_text(json.dumps({**json.loads(record.read_text()), **neutral}, indent=2))
            found = cbm_jobs.predict(name, "new.csv", {"orange": 1}, use="evidence", explain=True)
            Path(f"{name}.json").write_text(json.dumps(found))
        cbm_jobs.export("findings", "export/findings.onnx")
        kinds.write_films(Path("films"), patients=10, each=2)
        cbm_jobs.pack_folder("films", "films-data")
        shutil.copytree(".", out, ignore=shutil.ignore_patterns("*lock", "mlflow.db", "mlruns"))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
