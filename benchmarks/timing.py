"""Helpers with which the benchmarks time their work and print the results."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import psutil

MAX_SECONDS_TO_SETTLE = 3


def take_turns(
    measures: Mapping[str, Callable[[], float]], repeats: int, warm_up: int = 1, verbose: bool = False
) -> dict[str, list[float]]:
    """Run several measurements in turn, so that a slow period of the machine affects all of them alike.

    Args:
        measures: Functions that each measure one value, by name. Every second turn runs them in reverse order.
        repeats: How many turns count.
        warm_up: How many turns come first, and do not count.
        verbose: Print each value as it is measured.

    Returns:
        The values of each measurement, turn by turn.
    """
    values: dict[str, list[float]] = {name: [] for name in measures}
    for turn in range(warm_up + repeats):
        for name in reversed(list(measures)) if turn % 2 else measures:
            values[name].append(measures[name]())
            if verbose:
                print(f"Turn {turn + 1}, {name}: {values[name][-1]:.2f}", flush=True)
    return {name: measured[warm_up:] for name, measured in values.items()}


def cpu_time() -> float:
    """Wait until the decoders are idle, and return the CPU-seconds of this process and all its children."""
    deadline = time.monotonic() + MAX_SECONDS_TO_SETTLE
    while True:
        children = [child.as_dict(["status", "cpu_times"]) for child in psutil.Process().children(recursive=True)]
        if all(child["status"] != psutil.STATUS_RUNNING for child in children) or time.monotonic() > deadline:
            return time.process_time() + sum(sum(child["cpu_times"][:2]) for child in children)
        time.sleep(0.1)


def seconds_taken(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    """Run `work`, and return how far the `clock` has advanced."""
    started = clock()
    work()
    return clock() - started


def format_median(values: Sequence[float]) -> str:
    """Return the median of `values` as text, with their range."""
    ends = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
    return f"{statistics.median(values):.2f}{ends}"


def format_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """Divide two lists of measurements turn by turn, and return the median ratio as text, with its range."""
    return format_median([first / second for first, second in zip(numerators, denominators, strict=True)])
