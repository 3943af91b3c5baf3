"""Finds more workers for an elastic run that has fewer than it asked for, while a restart on them would pay."""

import time

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from cbm_core.events import Event, Progress
from cbm_distributed.launch.resources import Resources

SECONDS_TO_MEASURE = 5  # a task's speed
SECONDS_FOR_STRAGGLERS = 30  # nodes come one by one, and each restart takes time


class Growth:
    def __init__(self, resources: Resources, running: int) -> None:
        self.bundle, self.running, self.missing = resources.bundle, running, resources.workers - running
        self.has_asked = False  # for the restart
        self._created_at, self._restart_seconds = time.monotonic(), 0.0
        self._first: tuple[Progress, float] | None = None
        self._seconds_left = 0.0
        self._groups: dict[ray.ObjectRef[object], PlacementGroup] = {}
        self._first_arrival: float | None = None

    def heard(self, event: Event) -> None:
        if not isinstance(event, Progress):
            return
        now = time.monotonic()
        self._restart_seconds = self._restart_seconds or now - self._created_at  # as long as this start took
        if not event.can_pause:
            self._first, self._seconds_left = None, 0
        elif self._first is None or self._first[0].task != event.task or self._first[0].done >= event.done:
            self._first, self._seconds_left = (event, now), 0
        elif (elapsed := now - self._first[1]) >= SECONDS_TO_MEASURE:
            self._seconds_left = elapsed / (event.done - self._first[0].done) * (event.total - event.done)

    def is_due(self) -> bool:
        """The places are reserved meanwhile, which is also what makes an autoscaler add nodes."""
        if self.has_asked:
            return False
        if not self._pays(self.missing):
            self.close()
            return False
        if not self._groups:
            self._groups = {(group := placement_group([self.bundle])).ready(): group for _ in range(self.missing)}
        arrived = len(ray.wait(list(self._groups), num_returns=self.missing, timeout=0)[0])
        if self._pays(arrived):
            self._first_arrival = self._first_arrival or time.monotonic()
            self.has_asked = arrived == self.missing or time.monotonic() - self._first_arrival > SECONDS_FOR_STRAGGLERS
        return self.has_asked

    def close(self) -> None:
        for group in self._groups.values():
            remove_placement_group(group)
        self._groups, self._first_arrival = {}, None

    def _pays(self, more: int) -> bool:
        return self._seconds_left * more / (self.running + more) > self._restart_seconds
