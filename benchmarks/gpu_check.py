"""Runs the CUDA tests and every GPU benchmark in under nine minutes, without Ray or MLflow.

Each part is a program with its own time limit. Its lines are printed as they come, and written to one file.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
CARRIED = ROOT / ".gpu-packages"  # from `make gpu-packages`
NEEDED = "torch torchvision timm cv2 pandas pyarrow psutil pydantic simplejpeg webdataset pytest xdist hypothesis"
NEEDED += " cloudpickle lazy_loader"
MACHINE = """
import platform, safetensors, torch
from cbm_core.machine import usable_cores
from cbm_shards.images.crop_decoding import turbojpeg
print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU", f"and {usable_cores()} cores")
print(f"Python {platform.python_version()}, PyTorch {torch.__version__}, libjpeg-turbo 3: {bool(turbojpeg())}")
print(f"safetensors {safetensors.__version__}, which needs to be 0.8 or later to write without the GIL")
if not (torch.cuda.is_available() or {tiny}):
    raise SystemExit("PyTorch sees no GPU. --tiny checks the script without one.")
"""


class Part(NamedTuple):
    name: str
    seconds: float
    arguments: list[str]  # to Python


def plan(folder: Path, images: Path | None, tiny: bool) -> list[list[Part]]:
    """The parts of one list run at the same time, so none of those is timed. The limits add up to 530 seconds."""
    table, cores = str(folder / "labels.csv"), len(os.sched_getaffinity(0))
    photos = ["benchmarks/photos.py", str(folder), f"--count={16 if tiny else 512}"]
    tests = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/core/training/test_cuda.py"]
    training = ["benchmarks/training.py", table]
    training += ["backbone.name=test_resnet", "image_size=32", "batch_size=4"] if tiny else ["batch_size=256"]
    turns = ["--profile", *(["--steps=3", "--repeats=1"] if tiny else ["--steps=48", "--repeats=3"])]
    relabel = ["benchmarks/relabel.py", str(folder)]
    relabel += ["--images=16", "--all-images=10", "--repeats=1", "--models", "test_resnet"] if tiny else []
    relabel += [] if tiny else ["--images=4096", "--all-images=512", "--repeats=2"]
    untimed = [
        Part("CUDA tests", 180, [*tests, f"--numprocesses={0 if tiny else min(8, max(1, cores // 2))}"]),
        Part("group of one", 180, ["benchmarks/group_of_one.py", table]),
        Part("compiling", 180, [*training, "compile=true", "--steps=3", "--repeats=0"]),
    ]
    return [
        [
            Part("machine", 30, ["-c", MACHINE.replace("{tiny}", str(tiny))]),
            Part("images", 30, photos + ([f"--images={images.resolve()}"] if images else [])),
        ],
        untimed,
        [Part("eager training", 120, [*training, *turns])],
        [Part("compiled training", 110, [*training, "compile=true", "--no-stock", *turns])],
        [Part("relabelling", 90, relabel)],
    ]


class Report:
    """The file is rewritten with each line, so it is whole however the check ends."""

    def __init__(self, path: Path) -> None:
        self.path, self.lines, self.outcomes, self._lock = path, {}, {}, threading.Lock()

    def add(self, part: str, line: str, is_outcome: bool = False) -> None:
        with self._lock:
            print(f"[{part}] {line}", flush=True)
            self.lines.setdefault(part, []).append(line)
            if is_outcome:
                self.outcomes[part] = line
            sections = ("\n".join([f"## {name}", "", "```", *own, "```", ""]) for name, own in self.lines.items())
            self.path.write_text("\n".join(["# GPU check", "", *sections]))


def run_together(parts: list[Part], environment: dict[str, str], report: Report) -> None:
    def relay(part: Part, process: subprocess.Popen[str]) -> None:
        for line in process.stdout:
            report.add(part.name, line.rstrip())

    def watch(part: Part, process: subprocess.Popen[str]) -> None:
        (relaying := threading.Thread(target=relay, args=(part, process), daemon=True)).start()
        try:
            outcome = f"FAILED with status {status}" if (status := process.wait(part.seconds)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "FAILED at its time limit"
        end(process)
        relaying.join(1)
        report.add(part.name, f"{outcome} after {time.monotonic() - started:.0f} s", is_outcome=True)

    def end(process: subprocess.Popen[str]) -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    started, processes = time.monotonic(), []
    try:
        for part in parts:
            command = [sys.executable, "-u", *part.arguments]
            processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0, **options))
        watchers = [threading.Thread(target=watch, args=own, daemon=True) for own in zip(parts, processes, strict=True)]
        for action in (threading.Thread.start, threading.Thread.join):
            for watcher in watchers:
                action(watcher)
    finally:
        for process in processes:
            end(process)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder of JPEGs to use, in place of generated ones")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--only", nargs="+", metavar="PART", help="such as 'eager training'")
    parser.add_argument("--tiny", action="store_true", help="small models and long limits, which a CPU can run")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    carried = [] if arguments.tiny or Path(sys.prefix) == ROOT / ".venv" else [str(CARRIED)]
    sys.path += carried
    if missing := [name for name in NEEDED.split() if not importlib.util.find_spec(name)]:
        parser.error(f"this Python lacks {', '.join(missing)}. Run `make install`, or see docs/performance.md.")
    paths = {"PYTHONPATH": [*(str(ROOT / own) for own in ("", "data_shards", "distributed", "jobs")), *carried]}
    paths["LD_LIBRARY_PATH"] = carried
    environment = os.environ | {
        name: os.pathsep.join(filter(None, [*own, os.environ.get(name)])) for name, own in paths.items() if own
    }

    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    report = Report(arguments.out)
    with tempfile.TemporaryDirectory() as folder:
        preparation, *rest = plan(Path(folder), arguments.images, arguments.tiny)
        names = [part.name for parts in rest for part in parts]
        if unknown := set(arguments.only or ()) - set(names):
            parser.error(f"--only takes {names}, not {sorted(unknown)}")
        for parts in [preparation, *([part for part in own if part.name in (arguments.only or names)] for own in rest)]:
            slowness = 5 if arguments.tiny else 1
            run_together([part._replace(seconds=part.seconds * slowness) for part in parts], environment, report)
            failed = [name for name, outcome in report.outcomes.items() if outcome.startswith("FAILED")]
            if failed and parts is preparation:
                break
    for name, outcome in report.outcomes.items():
        report.add("summary", f"{name}: {outcome}")
    print(f"The results are in {arguments.out}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
