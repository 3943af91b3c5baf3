"""Contenders take turns, so that a machine's slow spells fall on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import psutil

MOST_SECONDS_TO_SETTLE = 3


def take_turns(
    measures: Mapping[str, Callable[[], float]], repeats: int, warm_up: int = 1, prints: bool = False
) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {name: [] for name in measures}
    for turn in range(warm_up + repeats):
        for name in reversed(list(measures)) if turn % 2 else measures:
            values[name].append(measures[name]())
            if prints:
                print(f"Turn {turn + 1}, {name}: {values[name][-1]:.2f}", flush=True)
    return {name: own[warm_up:] for name, own in values.items()}


def cpu_time() -> float:
    """Of this process and its decoders, once they have finished the batches that they load ahead."""
    deadline = time.monotonic() + MOST_SECONDS_TO_SETTLE
    while True:
        children = [child.as_dict(["status", "cpu_times"]) for child in psutil.Process().children(recursive=True)]
        if all(child["status"] != psutil.STATUS_RUNNING for child in children) or time.monotonic() > deadline:
            return time.process_time() + sum(sum(child["cpu_times"][:2]) for child in children)
        time.sleep(0.1)


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    started = clock()
    work()
    return clock() - started


def spread(values: Sequence[float]) -> str:
    ends = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
    return f"{statistics.median(values):.2f}{ends}"


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    return spread([first / second for first, second in zip(numerators, denominators, strict=True)])
