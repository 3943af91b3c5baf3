"""Measures every method for concepts, or for privileged information, on the test split over three seeds.

Run: python benchmarks/results.py concepts|privileged DATA OUT [KEY=VALUE]...
"""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import cbm_jobs
from cbm_core.allocator import keep_freed_memory
from cbm_core.config_parsing import parse_overrides

SEEDS = (0, 1, 2)
CORRECTABLE = ("sequential", "independent", "joint", "cem", "intcem", "post-hoc", "standard")
ROWS = {
    "concepts": [
        *("sequential", "independent", "joint", "joint method.connection=probabilities"),
        *("joint method.concept_weight=0.01", "cem", "intcem", "post-hoc", "standard", "multitask", "senn", "baseline"),
    ],
    "privileged": [
        *("baseline", "tram", "tram privileged.control=zero", "tram privileged.control=shuffle", "tram-plus-plus"),
        *("pi-dual", "het-tram", "heteroscedastic", "two-step-tram", "two-step-no-pi", "distilled-tram", "distill"),
        *("distill-no-pi", "marginalisation", "mean-imputation", "zero-imputation", "het-dropout", "miml-fcn"),
    ],
}
METRICS = {"concepts": ("accuracy", "concept_error"), "privileged": ("accuracy", "nll", "calibration_error")}


def measure(arguments: argparse.Namespace, row: str, seed: int) -> dict[str, float]:
    """Train one `row` of the table with one seed, and return its figures by column."""
    recipe, *row_settings = row.split()
    run = arguments.out / f"{'-'.join(row.split())}-{seed}"
    settings = parse_overrides([*arguments.settings, *row_settings])
    one_core = {"cpus_per_worker": 1, "quiet": True}
    stages = arguments.out / "stages"
    test = cbm_jobs.train(recipe, arguments.data, run, {**settings, "seed": seed}, stages=stages, **one_core)["test"]
    values = {name: test[name] for name in METRICS[arguments.table] if name in test}
    if recipe in CORRECTABLE:
        for policy in ("random", "uncertain"):
            curve = cbm_jobs.intervene(run, policy, **one_core)["curve"]
            values[f"{len(curve) // 4} groups, {policy}"] = curve[len(curve) // 4]["accuracy"]
        values[f"all {len(curve) - 1}"] = curve[-1]["accuracy"]
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=list(ROWS))
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--jobs", type=int, default=2, help="runs side by side, each on one core")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"), keep_freed_memory) as pool:
        pending = {row: pool.map(partial(measure, arguments, row), SEEDS) for row in ROWS[arguments.table]}
        results = {row: list(runs) for row, runs in pending.items()}

    columns = list(dict.fromkeys(name for runs in results.values() for name in runs[0]))
    print(f"| recipe | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 1)}|")
    for row, runs in results.items():
        cells = {name: f"{statistics.fmean(run[name] for run in runs):.3f}" for name in runs[0]}
        cells["accuracy"] += f" ± {statistics.stdev(run['accuracy'] for run in runs):.3f}"
        print(f"| `{row}` | {' | '.join(cells.get(name, '') for name in columns)} |")


if __name__ == "__main__":
    main()
