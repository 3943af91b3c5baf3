"""Pairs two groups of runs by seed and by image."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import numpy as np

from cbm_core.errors import UserError
from cbm_distributed.worker.split_scores import SplitScores, read_split_scores, sampling_units
from cbm_jobs.comparisons.groups import DATA, Group
from cbm_jobs.comparisons.intervals import Difference, ImageError, Paired, intervals, jackknife
from cbm_shards.format.dataset import Dataset

SHARES = ("accuracy", "top5_accuracy", "concept_error")
RESIDUALS = ("rmse", "mae", "concept_rmse")


class _Scores:
    """What a group's runs have stored about one split."""

    def __init__(self, group: Group, split: str) -> None:
        self.group, self.split, self.metrics = group, split, group.metrics(split)
        self.stored = {seed: read_split_scores(run.path).get(split) for seed, run in group.runs.items()}
        self.units = cache(self._count_units)

    def _count_units(self, of_concepts: bool) -> int:
        """How many independent images a metric is over. Without the data, each row is taken for one."""
        counts = [int((run.metrics() or {})[self.split]["count"]) for run in self.group.runs.values()]
        counts += [stored.units for stored in self.stored.values() if stored]
        with suppress(UserError):
            dataset = Dataset(self.group.record.data or "")
            if dataset.manifest.fingerprint == self.group.settings[DATA]:
                samples = dataset.samples(self.split)
                units = sampling_units(samples)[samples.annotations.images]
                has_concepts = ~np.isnan(samples.annotations.concepts).all(1)
                counts.append(len(np.unique(units[has_concepts] if of_concepts else units)))
        return min(counts)


class Pairing:
    """The differences of groups from one another on a split. Each group's files are read once."""

    def __init__(self, split: str) -> None:
        self.split = split
        self.bounded: set[str] = set()  # the groups whose image error, in some metric, is only a bound
        self._scores: dict[int, _Scores] = {}

    def differences(self, pairs: Sequence[tuple[Group, Group]]) -> list[dict[str, Difference]]:
        """For each pair, the first less the second, by metric. A metric's intervals hold for all pairs together."""
        each = [self._paired(first, second) for first, second in pairs]
        results: list[dict[str, Difference]] = [{} for _ in pairs]
        for metric in dict.fromkeys(metric for paired in each for metric in paired):
            members = [n for n, paired in enumerate(each) if metric in paired]
            for n, difference in zip(members, intervals([each[n][metric] for n in members]), strict=True):
                results[n][metric] = difference
        return results

    def _paired(self, group: Group, other: Group) -> dict[str, Paired]:
        first, second = self._scores_of(group), self._scores_of(other)
        seeds, paired = sorted(group.runs.keys() & other.runs.keys()), {}
        stored = [(first.stored[seed], second.stored[seed]) for seed in seeds]
        whole = [(one, two) for one, two in stored if one and two]
        same_blocks = len(whole) == len(seeds) and len({run.blocks for pair in whole for run in pair}) == 1
        for metric in second.metrics if seeds else ():
            if metric not in first.metrics or not group.is_scored_like(other, self.split, metric):
                continue
            by_seed = [first.metrics[metric][seed] - second.metrics[metric][seed] for seed in seeds]
            if not same_blocks:
                self.bounded.add(group.label)
            images = _measured_error(whole, metric) if same_blocks else None
            paired[metric] = Paired(by_seed, images or _largest_error(first, second, seeds, metric))
        return paired

    def _scores_of(self, group: Group) -> _Scores:
        if id(group) not in self._scores:
            self._scores[id(group)] = _Scores(group, self.split)
        return self._scores[id(group)]


def _measured_error(pairs: Sequence[tuple[SplitScores, SplitScores]], metric: str) -> ImageError | None:
    if not all(metric in run.without_block for pair in pairs for run in pair):
        return None
    differences = [np.subtract(one.without_block[metric], two.without_block[metric]) for one, two in pairs]
    return jackknife(np.mean(differences, axis=0), pairs[0][0].units, metric in SHARES)


def _largest_error(first: _Scores, second: _Scores, seeds: Sequence[int], metric: str) -> ImageError | None:
    """A bound from the two means alone, for a metric that has one."""
    if metric not in (*SHARES, *RESIDUALS):
        return None
    units = min(scores.units(metric.startswith("concept")) for scores in (first, second))
    if units < 2:
        return None
    one, two = (statistics.fmean(scores.metrics[metric][seed] for seed in seeds) for scores in (first, second))
    if metric in SHARES:  # the models differ on as many images as their shares allow
        return ImageError(min(one + two, 2 - one - two) / units + 2 / units**2, units - 1)
    # The models' residuals are taken to be unrelated, with a kurtosis of 9. That of normal ones is 3.
    return ImageError(2 * (one**2 + two**2) / units, units - 1)
