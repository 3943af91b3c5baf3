"""Writes a folder such as v1/ in today's formats: PYTHONPATH=tests python tests/formats/generate.py tests/formats/v2

Run it when a format's version rises. Never rewrite an earlier folder: it stands for what users have stored.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import cbm_jobs
import toy
from cbm_distributed.tracking.mlflow_model import write_mlflow_files
from cbm_distributed.worker.training import train_run
from local_ranks import Crash, CrashAt
from tiny_models import save_vision_language_model

SETTINGS = {**toy.SETTINGS, **toy.FP32, "backbone.frozen": True, "batch_size": 4, "epochs": 2, "select": "last"}
AUDIT = "image,label,suggested,score,reviewed\ntrain/1.png,green,red,0.9,drop\ntrain/2.jpg,blue,red,0.75,\n"


def crashing(*arguments):
    *arguments, worker = arguments
    return train_run(*arguments, replace(worker, emit=CrashAt("joint", 2)))


def main(out):
    out.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        rows = toy.rich_rows(9, 3, 3)
        rows.append({**rows[2], "image": "unlabelled/0.png", "label": ""})
        toy.packed(Path(scratch), rows, shard_images=5, **toy.ROLES)
        options = {
            "model": save_vision_language_model("siglip", Path("tiny")),
            "backbone": "small-cnn",
            "stages": "stages",
        }
        cbm_jobs.label_concepts("data", "phrased", ["spots"], keep="spots", **options)
        train = partial(cbm_jobs.train, "joint", "data", overrides=SETTINGS)
        train("finished")
        with patch("cbm_jobs.runs.train.train_run", crashing), suppress(Crash):
            train("interrupted")
        toy.fit_answers("finished", "data", route="classes")
        shutil.rmtree("finished/stages")
        shutil.rmtree("finished/analyses")
        Path("audit.csv").write_text(AUDIT)
        cbm_jobs.clean("data", "cleaned", audit="audit.csv", reviewed="audit.csv")
        Path("mlflow").mkdir()
        write_mlflow_files(json.loads(Path("finished/model.json").read_text()), "0" * 32, Path("mlflow"))
        for record in Path().glob("**/run.json"):  # nothing of the machine that wrote it
            neutral = {"environment": {}, "error": None}
            neutral |= {} if record.parent.name == "phrases" else {"data": "data"}
            record.write_text(json.dumps({**json.loads(record.read_text()), **neutral}, indent=2))
        for name in ("data", "cleaned", "phrased", "mlflow", "finished", "interrupted", "source/test"):
            shutil.copytree(
                name, out / name.replace("source/test", "images"), ignore=shutil.ignore_patterns("*lock", "wheels")
            )
    os.chdir(out)
    Path("predictions.json").write_text(json.dumps(cbm_jobs.predict("finished", "images", {"is_red": 1}), indent=2))
    weighed = cbm_jobs.predict("finished", "images", {"is_red": 1, "level": 12.5}, use="evidence")
    Path("evidence.json").write_text(json.dumps(weighed, indent=2))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
