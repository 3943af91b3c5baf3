"""What `cbm evaluate` prints, stores and uploads."""

from contextlib import nullcontext
from unittest.mock import Mock

import cbm_jobs
import toy
from cbm_jobs.analyses import analysis


def test_the_scores_and_the_confusion_matrices_are_uploaded_together(data, tmp_path, monkeypatch, cbm):
    cbm_jobs.train("joint", data, run := tmp_path / "run", {**toy.SETTINGS, "epochs": 1}, quiet=True)
    monkeypatch.setattr(analysis, "tracked", tracked := Mock(return_value=nullcontext()))
    done = cbm("evaluate", run, "--per-class", "--per-concept")
    assert done.returncode == 0, done.stderr
    assert "taken for" in done.stdout
    assert "macro_f1 is the mean F1" in done.stdout
    assert {path.stem for path in run.glob("analyses/*.json")} >= {"evaluate-test", "confusion-test"}
    assert tracked.call_count == 1
