"""Measures whether the filter that resizes training crops changes the accuracy, for each value of `antialias`.

Order, crops and evaluation are the same for each seed, so the differences are paired.

Run: python benchmarks/resize_filter.py DATA [KEY=VALUE]...
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from cbm_core.allocator import keep_freed_memory
from cbm_core.config_parsing import build_config, parse_overrides
from cbm_core.machine import compute_threads, usable_cores
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.worker.training import train_run

SETTINGS = {"method.name": "baseline", "backbone.train_from": "layer4", "image_size": 48, "epochs": 4, "select": "last"}
SETTINGS |= {"augment": "crop-flip", "crop_fraction": "centre"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a packed data set, with images larger than image_size")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--filters", nargs="+", default=["fast", "false"], help="to compare with true")
    arguments = parser.parse_args()
    keep_freed_memory()
    worker = Worker(Ranks(), compute_threads(usable_cores()))
    runs = {name: [] for name in ("true", *arguments.filters)}
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(arguments.seeds):
            for name, by_seed in runs.items():
                config = build_config(SETTINGS, parse_overrides(arguments.settings), {"seed": seed, "antialias": name})
                by_seed.append(train_run(config, arguments.data, Path(folder), Path(folder, "stages"), worker))
                print(
                    f"seed {seed}, {name}:",
                    {split: by_seed[-1][split]["accuracy"] for split in by_seed[-1]},
                    flush=True,
                )
    print("\n| `antialias` | val | to `true` | test | to `true` |\n|" + " --- |" * 5)
    for name, by_seed in runs.items():
        cells = []
        for split in ("val", "test"):
            accuracies = [100 * run[split]["accuracy"] for run in by_seed]
            reference = [100 * run[split]["accuracy"] for run in runs["true"]]
            for values in (accuracies, [first - second for first, second in zip(accuracies, reference, strict=True)]):
                cells.append(f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}")
        print(f"| `{name}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
