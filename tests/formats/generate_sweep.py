"""Writes a folder such as sweep-v1/ in today's formats: python tests/formats/generate_sweep.py tests/formats/sweep-v3

Run it when the version of sweep.json rises. Never rewrite an earlier folder: it stands for what users have stored.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import cbm_jobs

DATA = Path(__file__).resolve().parent / "v4/data"
GRID = {
    "recipe": "baseline",
    "grid": {"optimizer.lr": [0.0001, 0.03]},
    "set": {"backbone.name": "small-cnn", "backbone.frozen": True, "image_size": 16, "epochs": 4, "precision": "fp32"},
}


def main(out):
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        cbm_jobs.sweep(GRID, DATA, "sweep", parallel=1)
        for record in Path("sweep").glob("**/run.json"):  # nothing of the machine that wrote it
            stored = json.loads(record.read_text())
            neutral = {"environment": {}, "stages": None, "data": stored["data"] and "data"}
            record.write_text(json.dumps(stored | neutral, indent=2))
        shutil.copytree("sweep", out, ignore=shutil.ignore_patterns("*lock", ".*", "stages", "analyses"))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
