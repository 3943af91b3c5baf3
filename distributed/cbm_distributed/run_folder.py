"""A run's folder: its settings and status (`run.json`), and its curves (`history.jsonl`)."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from cbm_core.errors import Damaged
from cbm_core.events import Point
from cbm_core.migrations import RUN_VERSION, upgrade_run_record
from cbm_core.schema import Record
from cbm_core.storage.files import (
    Location,
    append_text,
    files_in,
    locate,
    read_from,
    read_json,
    read_record,
    read_versioned,
    write_json,
    write_text,
)

FORMAT_VERSION = 1  # of sweep.json and of the analyses
SECONDS_BETWEEN_UPLOADS = 5
Status = Literal["RUNNING", "FINISHED", "FAILED", "KILLED", "STOPPED"]  # the last is by a sweep, on purpose


class RunRecord(Record):
    format_version: int = RUN_VERSION
    id: str
    name: str
    experiment: str
    started: float
    settings: dict[str, Any]  # the config's identity, the data's fingerprint and the weights' checksum
    defaults: dict[str, Any] = Field(default_factory=dict)  # those that it began with, and that have since changed
    recipe: str | None = None
    data: str | None = None
    scored_on: dict[str, str] = Field(default_factory=dict)  # checksums of its val and test rows
    stages: str | None = None  # the store, where it lies outside the run
    environment: dict[str, str]
    status: Status = "RUNNING"
    ended: float | None = None
    error: str | None = None  # why it failed, or was stopped


class TrialEntry(Record):
    name: str  # of its folder
    recipe: str
    label: str  # the same for all seeds
    chosen: bool = False


class SweepIndex(Record):
    format_version: int = FORMAT_VERSION
    keys: tuple[str, ...]  # of the config, those that the sweep varies
    metric: str  # the one to plot
    trials: tuple[TrialEntry, ...]


class RunFolder:
    def __init__(self, path: Location) -> None:
        self.path = path

    def record(self) -> RunRecord | None:
        if not (path := self.path / "run.json").is_file():
            return None
        try:
            return RunRecord.model_validate(upgrade_run_record(read_versioned(path, RUN_VERSION)))
        except (ValidationError, TypeError) as error:
            raise Damaged(f"{path} is damaged: {error}") from None

    def defaults(self) -> dict[str, Any]:
        """The config's defaults that a resume applies in place of today's. A new run has none."""
        return record.defaults if (record := self.record()) else {}

    def write_record(self, record: RunRecord) -> None:
        write_json(self.path / "run.json", record.model_dump(mode="json"))

    def metrics(self) -> dict[str, dict[str, float]] | None:
        """None until the run is finished."""
        path = self.path / "metrics.json"
        return read_json(path) if path.is_file() else None

    def store(self) -> Location:
        record = self.record()
        return locate(record.stages) if record and record.stages else self.path / "stages"

    def sweep(self) -> SweepIndex | None:
        path = self.path / "sweep.json"
        return read_record(path, SweepIndex, FORMAT_VERSION) if path.is_file() else None

    def write_sweep(self, index: SweepIndex) -> None:
        write_json(self.path / "sweep.json", index.model_dump(mode="json"))

    def trial(self, name: str) -> "RunFolder":
        return RunFolder(self.path / "trials" / name)

    def trials(self) -> "list[RunFolder]":
        return [self.trial(entry.name) for entry in index.trials] if (index := self.sweep()) else []

    @property
    def summary(self) -> Location:
        """The Markdown that describes the run in MLflow."""
        return self.analyses / "summary.md"

    @property
    def analyses(self) -> Location:
        return self.path / "analyses"

    def analysis_points(self) -> list[Point]:
        documents = [read_versioned(path, FORMAT_VERSION) for path in files_in(self.analyses, "*.json")]
        return [Point(**point) for document in documents for point in document["points"]]

    def history(self, offset: int = 0) -> tuple[list[Point], int]:
        """The whole lines after a byte offset, and the offset after them."""
        path = self.path / "history.jsonl"
        try:
            lines = [line for line in read_from(path, offset).splitlines(keepends=True) if line.endswith(b"\n")]
        except FileNotFoundError:
            return [], offset
        points = []
        for line in lines:
            try:
                points.append(Point(**json.loads(line)))
            except (ValueError, TypeError):
                continue  # torn by a power cut; the finished stage supplies the point again
        return points, offset + sum(map(len, lines))


class HistoryWriter:
    """Appends each point of a run's curves once, though a resume replays steps. S3 cannot append, and gets it whole."""

    def __init__(self, folder: RunFolder) -> None:
        self.path = folder.path / "history.jsonl"
        self._lines = {(point.step, *point.values): _line(point) for point in folder.history()[0]}
        self._write()  # without any half-written line

    def add(self, point: Point) -> None:
        if (key := (point.step, *point.values)) in self._lines:
            return
        self._lines[key] = _line(point)
        if isinstance(self.path, Path):
            append_text(self.path, self._lines[key])
        elif time.monotonic() - self._written_at > SECONDS_BETWEEN_UPLOADS:
            self._write()

    def flush(self) -> None:
        if not isinstance(self.path, Path) and self._written < len(self._lines):
            self._write()

    def _write(self) -> None:
        write_text(self.path, "".join(self._lines.values()))
        self._written, self._written_at = len(self._lines), time.monotonic()


def _line(point: Point) -> str:
    return json.dumps(dataclasses.asdict(point)) + "\n"
