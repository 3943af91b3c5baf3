"""Measures the differences between groups of runs, paired by seed and by image."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import numpy as np

from cbm_core.errors import UserError
from cbm_distributed.worker.split_scores import SplitScores, read_split_scores, sampling_units
from cbm_jobs.comparisons.groups import DATA_KEY, RunGroup
from cbm_jobs.comparisons.intervals import ImageVariance, PairedDifferences, confidence_intervals, jackknife_variance
from cbm_jobs.comparisons.results import Difference
from cbm_shards.format.dataset import Dataset

SHARE_METRICS = ("accuracy", "top5_accuracy", "concept_error")
RESIDUAL_METRICS = ("rmse", "mae", "concept_rmse")


class _GroupScores:
    """What the runs of one group have stored about one split."""

    def __init__(self, group: RunGroup, split: str) -> None:
        self.group = group
        self.split = split
        self.metrics = group.metrics(split)
        self.block_scores = {seed: read_split_scores(run.path).get(split) for seed, run in group.runs.items()}
        self.count_units = cache(self._count_units)

    def _count_units(self, for_concepts: bool) -> int:
        """Return the number of independent images behind a metric of the label, or of the concepts.

        If the data is gone and the runs did not store the number, each row counts as one image.
        """
        counts = [int((run.metrics() or {})[self.split]["count"]) for run in self.group.runs.values()]
        counts += [scores.units for scores in self.block_scores.values() if scores]
        with suppress(UserError):
            dataset = Dataset(self.group.record.data or "")
            if dataset.manifest.fingerprint == self.group.settings[DATA_KEY]:
                samples = dataset.samples(self.split)
                units = sampling_units(samples)[samples.annotations.images]
                has_concepts = ~np.isnan(samples.annotations.concepts).all(1)
                counts.append(len(np.unique(units[has_concepts] if for_concepts else units)))
        return min(counts)


class RunPairing:
    """Measures differences between groups of runs on one split. It reads each group's files once."""

    def __init__(self, split: str) -> None:
        self.split = split
        self.unpaired_by_image: set[str] = set()  # the labels of groups whose image variance is only an upper bound
        self._scores: dict[int, _GroupScores] = {}  # by the group's id

    def differences(self, pairs: Sequence[tuple[RunGroup, RunGroup]]) -> list[dict[str, Difference]]:
        """Return, for each pair, the first group's metrics minus the second's, by metric.

        The intervals of one metric hold for all the pairs together.
        """
        paired = [self._pair(first, second) for first, second in pairs]
        results: list[dict[str, Difference]] = [{} for _ in pairs]
        for metric in dict.fromkeys(metric for by_metric in paired for metric in by_metric):
            positions = [position for position, by_metric in enumerate(paired) if metric in by_metric]
            intervals = confidence_intervals([paired[position][metric] for position in positions])
            for position, difference in zip(positions, intervals, strict=True):
                results[position][metric] = difference
        return results

    def _pair(self, group: RunGroup, other: RunGroup) -> dict[str, PairedDifferences]:
        """Return `group` minus `other`, for each metric that both have measured on the same rows."""
        first, second = self._scores_of(group), self._scores_of(other)
        seeds = sorted(group.runs.keys() & other.runs.keys())
        if not seeds:
            return {}
        stored = [(first.block_scores[seed], second.block_scores[seed]) for seed in seeds]
        complete = [(one, two) for one, two in stored if one and two]
        has_same_blocks = len(complete) == len(seeds) and len({run.blocks for pair in complete for run in pair}) == 1
        paired = {}
        for metric in second.metrics:
            if metric not in first.metrics or not group.has_same_rows(other, self.split, metric):
                continue
            by_seed = [first.metrics[metric][seed] - second.metrics[metric][seed] for seed in seeds]
            if not has_same_blocks:
                self.unpaired_by_image.add(group.label)
            measured = _measure_image_variance(complete, metric) if has_same_blocks else None
            paired[metric] = PairedDifferences(by_seed, measured or _bound_image_variance(first, second, seeds, metric))
        return paired

    def _scores_of(self, group: RunGroup) -> _GroupScores:
        if id(group) not in self._scores:
            self._scores[id(group)] = _GroupScores(group, self.split)
        return self._scores[id(group)]


def _measure_image_variance(pairs: Sequence[tuple[SplitScores, SplitScores]], metric: str) -> ImageVariance | None:
    """Return the jackknife variance of the mean difference, or None if a run has no block scores for `metric`."""
    if not all(metric in run.without_block for pair in pairs for run in pair):
        return None
    differences = [np.subtract(one.without_block[metric], two.without_block[metric]) for one, two in pairs]
    return jackknife_variance(np.mean(differences, axis=0), pairs[0][0].units, metric in SHARE_METRICS)


def _bound_image_variance(
    first: _GroupScores, second: _GroupScores, seeds: Sequence[int], metric: str
) -> ImageVariance | None:
    """Return the largest variance that the two groups' means allow, or None if `metric` has no such bound."""
    if metric not in (*SHARE_METRICS, *RESIDUAL_METRICS):
        return None
    units = min(scores.count_units(metric.startswith("concept")) for scores in (first, second))
    if units < 2:
        return None
    one, two = (statistics.fmean(scores.metrics[metric][seed] for seed in seeds) for scores in (first, second))
    if metric in SHARE_METRICS:  # assume that the models differ on as many images as their shares allow
        return ImageVariance(min(one + two, 2 - one - two) / units + 2 / units**2, units - 1)
    # Assume that the models' residuals are independent, with a kurtosis of 9. That of normal residuals is 3.
    return ImageVariance(2 * (one**2 + two**2) / units, units - 1)
