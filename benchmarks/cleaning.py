"""Measures test accuracy on CIFAR-100N after `cbm clean`, beside training on the crowd's labels, over three seeds.

The audit always uses a frozen ResNet-18 at 112 px, whatever network is then train_baseline.

Run: python benchmarks/cleaning.py DATA/cifar100n OUT NAME [KEY=VALUE]... --rows baseline 'baseline drop'
"""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
from noisy_labels import ONE_CORE, SEEDS, pack_once, train_baseline
from scipy.stats import ttest_rel

import cbm_jobs
from cbm_core.allocator import keep_freed_memory
from cbm_core.config_parsing import parse_overrides

COLUMNS = ["annotator", "batch_seconds"]
ROWS = ["baseline", "baseline reweight", "baseline reweight shuffled", "baseline drop", "baseline relabel"]


def audit_once(source: Path, out: Path, seed: int, is_shuffled: bool) -> Path:
    """Audit the crowd's labels, with the privileged columns shuffled or not, and return the path of the table."""
    data = out / "crowd"
    table = out / (f"audit-{seed}-shuffled.csv" if is_shuffled else f"audit-{seed}.csv")
    if is_shuffled:
        rows = pd.read_csv(source / "labels.csv").query("split == 'train'")
        rows[COLUMNS] = rows[COLUMNS].sample(frac=1, random_state=seed).to_numpy()
        data = pack_once(rows, source, out / f"shuffled{seed}", COLUMNS)
    if not table.exists():
        cbm_jobs.audit(train_baseline(data, seed, out), table, **ONE_CORE)
    return table


def measure(arguments: argparse.Namespace, row: str, seed: int) -> dict[str, float]:
    """Clean the data and train as one `row` of the table says, and return the accuracy by split."""
    out = arguments.out
    recipe, *cleaning = (word for word in row.split() if "=" not in word)
    settings = parse_overrides([*arguments.settings, *(word for word in row.split() if "=" in word), f"seed={seed}"])
    data = out / "-".join([*cleaning, str(seed)] if cleaning else ["crowd"])
    if not data.exists():
        audit = audit_once(arguments.source, out, seed, "shuffled" in cleaning)
        cbm_jobs.clean(out / "crowd", data, audit=audit, suspects=cleaning[0], quiet=True)
    run = out / arguments.name / "-".join([*row.split(), str(seed)])
    metrics = cbm_jobs.train(recipe, data, run, settings, stages=out / "stages", **ONE_CORE)
    return {split: scores["accuracy"] for split, scores in metrics.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder of labels.csv")
    parser.add_argument("out", type=Path)
    parser.add_argument("name", help="the name of a folder in OUT for these runs")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--rows", nargs="+", default=ROWS, help="a recipe, with any way of cleaning and any KEY=VALUE")
    arguments = parser.parse_args()
    if not (arguments.out / "crowd").exists():
        roles = {"image": "image", "label": "label", "split": "split", "privileged": COLUMNS}
        cbm_jobs.pack_table(arguments.source / "labels.csv", arguments.out / "crowd", **roles, quiet=True)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), keep_freed_memory) as pool:
        results = {row: pool.map(partial(measure, arguments, row), SEEDS) for row in arguments.rows}
        results = {row: list(runs) for row, runs in results.items()}

    print("| | val | test | test, from the first row (95% interval over seeds) |\n| --- | --- | --- | --- |")
    first = [run["test"] for run in results[arguments.rows[0]]]
    for row, runs in results.items():
        val, test = ([run[split] for run in runs] for split in ("val", "test"))
        low, high = ttest_rel(test, first).confidence_interval() if test != first else (0, 0)
        cells = [f"{statistics.fmean(val):.3f}", f"{statistics.fmean(test):.3f} ± {statistics.stdev(test):.3f}"]
        print(f"| {row} | {' | '.join(cells)} |", f"{(low + high) / 2:+.3f} ({low:+.3f} to {high:+.3f}) |")


if __name__ == "__main__":
    main()
