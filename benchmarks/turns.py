"""Contenders take turns, so that a machine's slow spells fall on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence


def take_turns(measures: Mapping[str, Callable[[], float]], repeats: int, warm_up: int = 1) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {name: [] for name in measures}
    for turn in range(warm_up + repeats):
        for name in reversed(list(measures)) if turn % 2 else measures:
            values[name].append(measures[name]())
    return {name: own[warm_up:] for name, own in values.items()}


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    started = clock()
    work()
    return clock() - started


def spread(values: Sequence[float]) -> str:
    ends = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
    return f"{statistics.median(values):.2f}{ends}"


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    return spread([first / second for first, second in zip(numerators, denominators, strict=True)])
