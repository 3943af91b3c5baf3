"""Does resizing training crops without antialiasing cost accuracy? The same runs with each filter, seed by seed.

The default is bilinear, and `antialias=true` averages areas. Order, crops and evaluation are the same.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from cbm_core.config_parsing import build_config, parse_overrides
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.allocator import keep_freed_memory
from cbm_distributed.worker import train_run
from cbm_shards.parallel import usable_cores

SETTINGS = {"method.name": "baseline", "backbone.train_from": "layer4", "image_size": 48, "epochs": 4, "select": "last"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a packed data set, with images larger than image_size")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    keep_freed_memory()
    accuracies: dict[bool, list[float]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder)
        for seed in range(arguments.seeds):
            for antialias, own in accuracies.items():
                varied = {"seed": seed, "antialias": antialias}
                config = build_config(SETTINGS, parse_overrides(arguments.settings), varied)
                metrics = train_run(config, arguments.data, run, run / "stages", Worker(Ranks(), usable_cores()))
                own.append(100 * metrics["test"]["accuracy"])
    bilinear, area = accuracies.values()
    differences = [first - second for first, second in zip(bilinear, area, strict=True)]
    for name, values in {"bilinear": bilinear, "area": area, "difference": differences}.items():
        print(f"{name}: {statistics.mean(values):.1f}% ± {statistics.stdev(values):.1f}")


if __name__ == "__main__":
    main()
