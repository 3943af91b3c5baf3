"""Writes clicked data and a revised model with parts, in today's formats.

Run: PYTHONPATH=tests python tests/formats/generate_parts.py tests/formats/parts-vN. Never rewrite an earlier folder.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import cbm_jobs
import drawn_birds
import toy


def main(out):
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        source = drawn_birds.write(Path("source"), classes=4, counts=(4, 1, 1), side=64)
        drawn_birds.pack(source, "data", drawn_birds.clicks(source))
        cbm_jobs.train(None, "data", "trained", {**drawn_birds.SETTINGS, **toy.FP32, "image_size": 64})
        cbm_jobs.revise("trained", "revised", strike="migrates", add_classes=drawn_birds.class_table(5))
        record = Path("revised/run.json")  # nothing of the machine that wrote it
        neutral = {"environment": {}, "data": "data", "stages": None}
        record.write_text(json.dumps({**json.loads(record.read_text()), **neutral}, indent=2))
        for name in ("data", "revised"):
            shutil.copytree(name, out / name, ignore=shutil.ignore_patterns("*lock"))
        shutil.copy(source / "test-1.png", out / "bird.png")
    os.chdir(out)
    Path("prediction.json").write_text(json.dumps(cbm_jobs.predict("revised", "bird.png"), indent=2))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
