"""Finds more workers for an elastic run, which may start with fewer workers than it asked for."""

import time

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from cbm_core.events import Event, Progress
from cbm_distributed.launch.resources import Resources

SECONDS_TO_MEASURE = 5  # the speed of training
SECONDS_FOR_STRAGGLERS = 30  # nodes come one by one, and each restart takes time


class ScaleUp:
    """Decides when a run that has `running` workers should restart with more of those in `resources`.

    A restart is worthwhile if the extra workers save more time than the last start took.
    """

    def __init__(self, resources: Resources, running: int) -> None:
        self.bundle = resources.bundle
        self.running = running
        self.missing = resources.workers - running
        self.has_asked_for_restart = False
        self._created_at = time.monotonic()
        self._restart_seconds = 0.0
        self._first_progress: Progress | None = None  # the speed is measured from this event
        self._first_progress_at = 0.0
        self._seconds_left = 0.0  # of training; 0 while unknown
        self._reservations: dict[ray.ObjectRef[object], PlacementGroup] = {}
        self._first_arrival_at: float | None = None

    def observe(self, event: Event) -> None:
        """Update the estimates of a restart's duration and of the training time left, from a worker's event."""
        if not isinstance(event, Progress):
            return
        now = time.monotonic()
        first = self._first_progress
        self._restart_seconds = self._restart_seconds or now - self._created_at  # as long as this start took
        if not event.can_pause:
            self._first_progress = None
            self._seconds_left = 0
        elif first is None or first.task != event.task or first.done >= event.done:
            self._first_progress = event
            self._first_progress_at = now
            self._seconds_left = 0
        elif (elapsed := now - self._first_progress_at) >= SECONDS_TO_MEASURE:
            self._seconds_left = elapsed / (event.done - first.done) * (event.total - event.done)

    def should_restart(self) -> bool:
        """Return True, once, when enough new workers are available to make a restart worthwhile.

        While a restart could be worthwhile, this reserves the missing workers, which makes an autoscaler add nodes.
        """
        if self.has_asked_for_restart:
            return False
        if not self._is_worth_restarting(self.missing):
            self.close()
            return False
        if not self._reservations:
            groups = [placement_group([self.bundle]) for _ in range(self.missing)]
            self._reservations = {group.ready(): group for group in groups}
        arrived = len(ray.wait(list(self._reservations), num_returns=self.missing, timeout=0)[0])
        if self._is_worth_restarting(arrived):
            self._first_arrival_at = self._first_arrival_at or time.monotonic()
            has_waited = time.monotonic() - self._first_arrival_at > SECONDS_FOR_STRAGGLERS
            self.has_asked_for_restart = arrived == self.missing or has_waited
        return self.has_asked_for_restart

    def close(self) -> None:
        """Release the reserved workers."""
        for group in self._reservations.values():
            remove_placement_group(group)
        self._reservations = {}
        self._first_arrival_at = None

    def _is_worth_restarting(self, extra_workers: int) -> bool:
        """Return whether so many more workers would save more training time than a restart costs."""
        return self._seconds_left * extra_workers / (self.running + extra_workers) > self._restart_seconds
