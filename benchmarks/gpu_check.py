"""Runs the CUDA tests and every GPU benchmark in under nine minutes, without Ray or MLflow.

Each part is a program with its own time limit. Its lines are printed as they come, and written to one file.

Run: make gpu-check, or python benchmarks/gpu_check.py [--images FOLDER] [--out FILE] [--tiny]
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
GPU_PACKAGES = ROOT / ".gpu-packages"  # from `make gpu-packages`
SECONDS_TO_REPORT = 20  # after a part's time limit
NEEDED_MODULES = (
    "torch torchvision timm cv2 pandas pyarrow psutil pydantic simplejpeg webdataset pytest xdist hypothesis "
    "pytest_timeout cloudpickle lazy_loader"
)


class Part(NamedTuple):
    """One program of the check."""

    name: str
    seconds: float  # its time limit
    arguments: list[str]  # to Python


def plan_parts(folder: Path, images: Path | None, tiny: bool) -> list[list[Part]]:
    """Return the parts in batches that run one after the other. The time limits add up to 530 seconds.

    The parts of one batch run at the same time, so a part that measures speed is alone in its batch.

    Args:
        folder: Where the images and their table are written.
        images: A folder of JPEGs to use in place of generated ones.
        tiny: Use sizes that a CPU can run.
    """
    table = str(folder / "labels.csv")
    machine = ["benchmarks/machine.py"]
    photos = ["benchmarks/photos.py", str(folder)]
    tests = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--timeout=150", "tests/gpu"]
    training = ["benchmarks/training.py", table]
    group = ["benchmarks/group_of_one.py", table]
    norms = ["benchmarks/sync_norm.py"]
    relabel = ["benchmarks/relabel.py", str(folder)]
    if images:
        photos += [f"--images={images.resolve()}"]
    if tiny:
        machine += ["--allow-cpu"]
        photos += ["--count=16"]
        tests += ["--numprocesses=0", "-k", "mixing"]
        group += ["backbone.name=small-cnn"]
        norms += ["--model=test_resnet", "--batch-size=2", "--size=32"]
        training += ["backbone.name=test_resnet", "image_size=32", "batch_size=4"]
        timing = ["--profile", "--steps=3", "--repeats=1"]
        relabel += ["--images=16", "--all-images=10", "--repeats=1", "--models", "test_resnet"]
    else:
        photos += ["--count=512"]
        tests += [f"--numprocesses={min(8, max(1, len(os.sched_getaffinity(0)) // 2))}"]
        training += ["batch_size=256"]
        timing = ["--profile", "--steps=48", "--repeats=3"]
        relabel += ["--images=4096", "--all-images=512", "--repeats=2"]
    return [
        [Part("machine", 30, machine), Part("images", 30, photos)],
        [
            Part("CUDA tests", 180, tests),
            Part("group of one", 180, group),
            Part("compiling", 180, [*training, "compile=true", "--steps=3", "--repeats=0"]),
        ],
        [Part("eager training", 100, [*training, *timing])],
        [Part("compiled training", 90, [*training, "compile=true", "--no-stock", *timing])],
        [Part("sync norm", 40, norms)],
        [Part("relabelling", 90, relabel)],
    ]


class CheckReport:
    """The output of all parts. Its file is rewritten after each line, so it is complete however the check ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[str, list[str]] = {}  # by part
        self.outcomes: dict[str, str] = {}  # by part
        self.has_failure = False
        self._lock = threading.Lock()

    def add(self, part: str, line: str, is_outcome: bool = False) -> None:
        """Print one line of a part, and add it to the file."""
        with self._lock:
            print(f"[{part}] {line}", flush=True)
            self.lines.setdefault(part, []).append(line)
            if is_outcome:
                self.outcomes[part] = line
            sections = ("\n".join([f"## {name}", "", "```", *lines, "```", ""]) for name, lines in self.lines.items())
            self.path.write_text("\n".join(["# GPU check", "", *sections]))


def run_together(parts: list[Part], environment: dict[str, str], report: CheckReport) -> None:
    """Run the parts at the same time. Each is killed with its children when it ends or reaches its time limit."""

    def relay(part: Part, process: subprocess.Popen[str]) -> None:
        for line in process.stdout:
            report.add(part.name, line.rstrip())

    def watch(part: Part, process: subprocess.Popen[str]) -> None:
        (relaying := threading.Thread(target=relay, args=(part, process), daemon=True)).start()
        try:
            outcome = f"FAILED with status {status}" if (status := process.wait(part.seconds)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "FAILED at its time limit"
            process.send_signal(signal.SIGINT)  # as Ctrl-C does, so that pytest lists the failures so far
            with suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_REPORT)
        if outcome != "passed":
            report.has_failure = True
        kill_group(process)
        relaying.join(1)
        report.add(part.name, f"{outcome} after {time.monotonic() - started:.0f} s", is_outcome=True)

    def kill_group(process: subprocess.Popen[str]) -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in the background, the parts would inherit "ignore"
    started = time.monotonic()
    processes = []
    try:
        for part in parts:
            command = [sys.executable, "-u", *part.arguments]
            processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0, **options))
        watchers = [
            threading.Thread(target=watch, args=pair, daemon=True) for pair in zip(parts, processes, strict=True)
        ]
        for watcher in watchers:
            watcher.start()
        for watcher in watchers:
            watcher.join()
    finally:
        for process in processes:
            kill_group(process)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder of JPEGs to use, in place of generated ones")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--only", nargs="+", metavar="PART", help="such as 'eager training'")
    parser.add_argument("--tiny", action="store_true", help="small models and long limits, which a CPU can run")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    extra_paths = [] if arguments.tiny or Path(sys.prefix) == ROOT / ".venv" else [str(GPU_PACKAGES)]
    sys.path += extra_paths
    if missing := [name for name in NEEDED_MODULES.split() if not importlib.util.find_spec(name)]:
        parser.error(f"this Python lacks {', '.join(missing)}. Run `make install`, or `make gpu-packages`.")
    paths = {
        "PYTHONPATH": [*(str(ROOT / package) for package in ("", "data_shards", "distributed", "jobs")), *extra_paths]
    }
    paths["LD_LIBRARY_PATH"] = extra_paths
    environment = os.environ | {
        name: os.pathsep.join(filter(None, [*folders, os.environ.get(name)]))
        for name, folders in paths.items()
        if folders
    }

    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    report = CheckReport(arguments.out)
    with tempfile.TemporaryDirectory() as folder:
        preparation, *rest = plan_parts(Path(folder), arguments.images, arguments.tiny)
        names = [part.name for parts in rest for part in parts]
        if unknown := set(arguments.only or ()) - set(names):
            parser.error(f"--only takes {names}, not {sorted(unknown)}")
        chosen = [[part for part in parts if part.name in (arguments.only or names)] for parts in rest]
        slowness = 5 if arguments.tiny else 1
        for parts in [preparation, *chosen]:
            run_together([part._replace(seconds=part.seconds * slowness) for part in parts], environment, report)
            if report.has_failure and parts is preparation:
                break
    for name, outcome in report.outcomes.items():
        report.add("summary", f"{name}: {outcome}")
    print(f"The results are in {arguments.out}.")
    sys.exit(report.has_failure)


if __name__ == "__main__":
    main()
