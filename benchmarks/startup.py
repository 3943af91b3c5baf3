"""Seconds until the command line answers, beside those that importing PyTorch takes."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from turns import ratio, seconds, spread, take_turns

CBM = Path(sys.executable).with_name("cbm")
COMMANDS = {
    "`cbm --help`": ([CBM, "--help"], 0),
    "an error in a config": ([CBM, "train", "joint", "--data=data", "--out=run", "optimizer.lrr=1"], 2),
    "`import torch`": ([sys.executable, "-c", "import torch"], 0),
}


def run(command: list[str], status: int) -> None:
    assert subprocess.run(command, capture_output=True).returncode == status


def main() -> None:
    times = take_turns({name: partial(seconds, partial(run, *how)) for name, how in COMMANDS.items()}, repeats=7)
    print("| answer | seconds | to `import torch` |\n| --- | --- | --- |")
    for name, own in times.items():
        print(f"| {name} | {spread(own)} | {ratio(own, times['`import torch`'])} |")


if __name__ == "__main__":
    main()
