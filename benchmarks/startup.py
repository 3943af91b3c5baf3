"""Measures the seconds until the command line answers, beside the seconds that importing PyTorch takes.

Run: python benchmarks/startup.py
"""

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path

from timing import format_median, format_ratio, seconds_taken, take_turns

CBM = Path(sys.executable).with_name("cbm")
COMMANDS = {
    "`cbm --help`": ([CBM, "--help"], 0),
    "an error in a config": ([CBM, "train", "joint", "--data=data", "--out=run", "optimizer.lrr=1"], 2),
    "`import torch`": ([sys.executable, "-c", "import torch"], 0),
}


def run(command: list[str], status: int) -> None:
    """Run a command, and check that it exits with this `status`."""
    assert subprocess.run(command, capture_output=True).returncode == status


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    times = take_turns(
        {
            name: partial(seconds_taken, partial(run, *command_and_status))
            for name, command_and_status in COMMANDS.items()
        },
        repeats=7,
    )
    print("| answer | seconds | to `import torch` |\n| --- | --- | --- |")
    for name, measured in times.items():
        print(f"| {name} | {format_median(measured)} | {format_ratio(measured, times['`import torch`'])} |")


if __name__ == "__main__":
    main()
