"""A run's folder: its settings and status (`run.json`), and its curves (`history.jsonl`)."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from cbm_core.errors import Damaged
from cbm_core.events import Point
from cbm_core.migrations import RUN_VERSION, SWEEP_VERSION, upgrade_run_record, upgrade_sweep_index
from cbm_core.schema import Record
from cbm_core.storage.files import (
    Location,
    append_text,
    read_byte_range,
    read_json,
    read_versioned_json,
    sorted_glob,
    to_location,
    write_json,
    write_text,
)

FORMAT_VERSION = 1  # of the analyses
SECONDS_BETWEEN_UPLOADS = 5
Status = Literal["RUNNING", "FINISHED", "FAILED", "KILLED", "STOPPED"]  # only a sweep stops a run, on purpose


class RunRecord(Record):
    """The content of `run.json`: what a run is, and how far it has got."""

    format_version: int = RUN_VERSION
    id: str
    name: str
    experiment: str
    started: float
    settings: dict[str, Any]  # the config's identity, the data's fingerprint and the weights' checksum
    defaults: dict[str, Any] = Field(default_factory=dict)  # config defaults that have changed since the run began
    recipe: str | None = None
    data: str | None = None
    scored_on: dict[str, str] = Field(default_factory=dict)  # checksums of its val and test rows
    stages: str | None = None  # the folder of stages, if it is outside the run's folder
    environment: dict[str, str]
    status: Status = "RUNNING"
    ended: float | None = None
    error: str | None = None  # why it failed, or was stopped
    diverged: bool = False  # whether it failed because training diverged, which another attempt would repeat


class TrialEntry(Record):
    """One trial in `sweep.json`."""

    name: str  # of its folder
    recipe: str
    label: str  # the same for all seeds
    chosen: bool = False  # whether it is a seed of the best point of its recipe


class SweepIndex(Record):
    """The content of `sweep.json`: a sweep's trials, and what it varies."""

    format_version: int = SWEEP_VERSION
    keys: tuple[str, ...]  # the config keys that the sweep varies
    metric: str  # the one to plot
    trials: tuple[TrialEntry, ...]
    winner: str | None = None  # the trial that the sweep's folder stands for, wherever a run is taken


class RunFolder:
    """Reads and writes the files in the folder of a run or a sweep."""

    def __init__(self, path: Location) -> None:
        self.path = path

    def record(self) -> RunRecord | None:
        """Return the content of `run.json`, or None if there is no such file. Raise Damaged if it is invalid."""
        if not (path := self.path / "run.json").is_file():
            return None
        try:
            return RunRecord.model_validate(upgrade_run_record(read_versioned_json(path, RUN_VERSION)))
        except (ValidationError, TypeError) as error:
            raise Damaged(f"{path} is damaged: {error}") from None

    def defaults(self) -> dict[str, Any]:
        """Return the old config defaults that a resume must use in place of today's. A new run has none."""
        return record.defaults if (record := self.record()) else {}

    def write_record(self, record: RunRecord) -> None:
        """Write `run.json`."""
        write_json(self.path / "run.json", record.model_dump(mode="json"))

    def metrics(self) -> dict[str, dict[str, float]] | None:
        """Return the final metrics by split, or None if the run has not finished."""
        path = self.path / "metrics.json"
        return read_json(path) if path.is_file() else None

    def store(self) -> Location:
        """Return the folder that holds the run's stages."""
        record = self.record()
        return to_location(record.stages) if record and record.stages else self.path / "stages"

    def sweep(self) -> SweepIndex | None:
        """Return the content of `sweep.json`, or None if this is not a sweep."""
        if not (path := self.path / "sweep.json").is_file():
            return None
        try:
            return SweepIndex.model_validate(upgrade_sweep_index(read_versioned_json(path, SWEEP_VERSION)))
        except ValidationError as error:
            raise Damaged(f"{path} is damaged: {error}") from None

    def write_sweep(self, index: SweepIndex) -> None:
        """Write `sweep.json`."""
        write_json(self.path / "sweep.json", index.model_dump(mode="json"))

    def trial(self, name: str) -> "RunFolder":
        """Return the folder of this sweep's trial called `name`."""
        return RunFolder(self.path / "trials" / name)

    def trials(self) -> "list[RunFolder]":
        """Return the folders of this sweep's trials. A single run has none."""
        return [self.trial(entry.name) for entry in index.trials] if (index := self.sweep()) else []

    @property
    def summary(self) -> Location:
        """The Markdown file that describes the run in MLflow."""
        return self.analyses / "summary.md"

    @property
    def analyses(self) -> Location:
        """The folder of the analyses' tables, plots and JSON files."""
        return self.path / "analyses"

    def analysis_points(self) -> list[Point]:
        """Return the metrics of all stored analyses, as points for MLflow."""
        documents = [read_versioned_json(path, FORMAT_VERSION) for path in sorted_glob(self.analyses, "*.json")]
        return [Point(**point) for document in documents for point in document["points"]]

    def history(self, offset: int = 0) -> tuple[list[Point], int]:
        """Return the points in `history.jsonl` after the byte `offset`, and the offset to read from next time.

        A last line that is still being written is left for the next call.
        """
        path = self.path / "history.jsonl"
        try:
            lines = [line for line in read_byte_range(path, offset).splitlines(keepends=True) if line.endswith(b"\n")]
        except FileNotFoundError:
            return [], offset
        points = []
        for line in lines:
            try:
                points.append(Point(**json.loads(line)))
            except (ValueError, TypeError):
                continue  # a line that a crash has damaged. The finished stage sends its point again
        return points, offset + sum(map(len, lines))


class HistoryWriter:
    """Writes each point of a run's curves to `history.jsonl` once, although a resume repeats some steps.

    A bucket cannot append to a file, so there the whole file is uploaded every few seconds.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.path = folder.path / "history.jsonl"
        self._lines = {(point.step, *point.values): _json_line(point) for point in folder.history()[0]}
        self._write()  # this drops any half-written line

    def add(self, point: Point) -> None:
        """Store `point`, unless one with the same step and names is stored already."""
        if (key := (point.step, *point.values)) in self._lines:
            return
        self._lines[key] = _json_line(point)
        if isinstance(self.path, Path):
            append_text(self.path, self._lines[key])
        elif time.monotonic() - self._written_at > SECONDS_BETWEEN_UPLOADS:
            self._write()

    def flush(self) -> None:
        """Upload the points that a bucket does not have yet."""
        if not isinstance(self.path, Path) and self._written < len(self._lines):
            self._write()

    def _write(self) -> None:
        """Write the whole file anew."""
        write_text(self.path, "".join(self._lines.values()))
        self._written = len(self._lines)
        self._written_at = time.monotonic()


def _json_line(point: Point) -> str:
    return json.dumps(dataclasses.asdict(point)) + "\n"
