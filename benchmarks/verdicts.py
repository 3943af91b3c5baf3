"""Measures how often `cbm compare` says "better", in simulated tables whose truth is known.

Run: python benchmarks/verdicts.py
"""

import argparse
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from cbm_jobs.comparisons.intervals import PairedDifferences, confidence_intervals, jackknife_variance

BLOCKS = 30
ACCURACY = 0.8


class SimulatedTable(NamedTuple):
    """A baseline and its rivals. Only the first rival has a true `gain` in accuracy."""

    rivals: int = 8
    seeds: int = 3
    groups: int = 600  # a multiple of BLOCKS
    shots: int = 1  # near-copies in differences group, which a model gets all right or all wrong
    seed_spread: float = 0.005  # of a run's true accuracy
    unstable: int = 0  # rivals whose spread is ten times that
    shared: float = 0.95  # how much of a method's mistakes its seeds have in common
    gain: float = 0.0


TABLES = {
    "1 rival": SimulatedTable(rivals=1),
    "8 rivals": SimulatedTable(),
    "8 rivals, 2 seeds": SimulatedTable(seeds=2),
    "8 rivals, 30 images": SimulatedTable(groups=30),
    "8 rivals, 120 groups of 5 near-copies": SimulatedTable(groups=120, shots=5),
    "8 rivals, seeds that matter more than the images": SimulatedTable(groups=3000, seed_spread=0.03, shared=0.5),
    "30 rivals, 8 of them unstable, 5 seeds": SimulatedTable(rivals=30, unstable=8, seeds=5, groups=3000),
    "1 rival, a gain of 3 points on 3,000 images": SimulatedTable(rivals=1, groups=3000, gain=0.03),
    "8 rivals, a gain of 5 points on 3,000 images": SimulatedTable(groups=3000, gain=0.05),
    "8 rivals, a gain of 10 points on 600 images": SimulatedTable(gain=0.1),
}


def simulate(table: SimulatedTable, repeats: int, seed: int = 0) -> dict[str, float]:
    """Simulate a table `repeats` times, and return how often each of these happened.

    "false better": a rival without a gain was called better. "seeds alone": the same, by a paired t-test over seeds.
    "found": the true gain was found. "all hold": every interval contained its true difference.
    """
    random = np.random.default_rng(seed)
    methods = table.rivals + 1
    outcomes = []
    truth = np.array([0, table.gain] + [0] * (table.rivals - 1))
    spread = table.seed_spread * np.where(np.arange(methods) >= methods - table.unstable, 10, 1)
    for _ in range(repeats):
        of_image = random.normal(size=table.groups)
        of_method = random.normal(size=(methods, 1, table.groups))
        of_run = random.normal(size=(methods, table.seeds, table.groups))
        mistakes = table.shared**0.5 * of_method + (1 - table.shared) ** 0.5 * of_run
        difficulty = 0.9**0.5 * of_image + 0.1**0.5 * mistakes
        accuracy = ACCURACY + truth[:, None] + spread[:, None] * random.normal(size=(methods, table.seeds))
        is_right = np.repeat(difficulty < ndtri(accuracy.clip(ndtr(-5), ndtr(5)))[..., None], table.shots, axis=2)
        by_block = is_right.reshape(methods, table.seeds, BLOCKS, -1).mean(3)
        by_block = by_block[1:] - by_block[0]
        by_seed = by_block.mean(2)
        without_block = ((by_block.sum(2, keepdims=True) - by_block) / (BLOCKS - 1)).mean(1)
        pairs = zip(by_seed.tolist(), without_block, strict=True)
        found = confidence_intervals(
            [
                PairedDifferences(differences, jackknife_variance(jackknifed, table.groups, is_share=True))
                for differences, jackknifed in pairs
            ]
        )
        low, high = (np.array([difference[end] for difference in found]) for end in ("low", "high"))
        is_null = truth[1:] == 0
        error = by_seed.std(1, ddof=1) / table.seeds**0.5
        low_by_seeds_alone = (by_seed.mean(1) - stdtrit(table.seeds - 1, 0.975) * error)[is_null & (error > 1e-9)]
        holds = (low <= truth[1:]) & (truth[1:] <= high)
        outcomes.append(
            [(low[is_null] > 0).any(), (low_by_seeds_alone > 0).any(), table.gain and low[0] > 0, holds.all()]
        )
    return dict(zip(("false better", "seeds alone", "found", "all hold"), np.mean(outcomes, 0).tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1000)
    repeats = parser.parse_args().repeats
    for name, table in TABLES.items():
        print(
            f"{name}:", ", ".join(f"{key} {share:.1%}" for key, share in simulate(table, repeats).items()), flush=True
        )


if __name__ == "__main__":
    main()
