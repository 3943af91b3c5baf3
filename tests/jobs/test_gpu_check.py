"""`make gpu-check`, on the CPU at a tiny size."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tracked import wait_for

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu_check.py"
GPU_CHECK = runpy.run_path(str(SCRIPT))


def test_the_time_limits_add_up_to_under_nine_minutes(tmp_path):
    assert (
        sum(max(part.seconds for part in parts) for parts in GPU_CHECK["plan_parts"](tmp_path, None, tiny=False)) < 540
    )


def test_a_hung_part_is_ended_with_its_children_and_keeps_what_it_printed(tmp_path):
    hung = "import subprocess; child = subprocess.Popen(['sleep', '600']); print(child.pid); child.wait()"
    parts = [GPU_CHECK["Part"]("hung", 2, ["-c", hung]), GPU_CHECK["Part"]("quick", 60, ["-c", "print(6 * 7)"])]
    report = GPU_CHECK["CheckReport"](tmp_path / "out.md")
    GPU_CHECK["run_together"](parts, dict(os.environ), report)
    child, *_, outcome = report.lines["hung"]
    text = (tmp_path / "out.md").read_text()
    assert report.has_failure
    assert outcome.startswith("FAILED at its time limit")
    assert "## quick\n\n```\n42\npassed" in text
    wait_for(lambda: not any(p.pid == int(child) and p.info["cmdline"] for p in psutil.process_iter(["cmdline"])), 30)


def test_failed_tests_are_named_even_if_the_time_runs_out(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import time\ndef test_wrong(): assert 1 == 2\ndef test_slow(): time.sleep(600)"
    )
    report = GPU_CHECK["CheckReport"](tmp_path / "out.md")
    part = GPU_CHECK["Part"]("tests", 5, ["-m", "pytest", "-q", str(tmp_path)])
    GPU_CHECK["run_together"]([part], os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, report)
    assert any(line.startswith("FAILED") and "test_wrong" in line for line in report.lines["tests"])


@pytest.mark.full
def test_every_part_passes_without_ray_and_mlflow(tmp_path):
    for name in ("ray", "mlflow"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    command = [sys.executable, SCRIPT, "--tiny", "--out", tmp_path / "out.md"]
    # The graphs are captured, but no C++ is generated for them, which takes minutes. test_compiling.py covers that.
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "TORCH_COMPILE_OVERRIDE_BACKENDS": ">=0:aot_eager"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr
    text = (tmp_path / "out.md").read_text()
    assert len(re.findall(r": passed after", text)) == 9
    for expected in (
        "| `tram` |",
        "| `tram compile=true` |",
        "aten::",
        "compile=true: the weights",
        "| one annotator |",
    ):
        assert expected in text
