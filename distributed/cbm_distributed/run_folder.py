"""A run's folder: who it is (`run.json`), and its curves so far (`history.jsonl`)."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Literal

from cbm_core.events import Point
from cbm_core.files import read_json, read_versioned, write_json, write_text
from cbm_core.schema import Record

FORMAT_VERSION = 1
Status = Literal["RUNNING", "FINISHED", "FAILED", "KILLED", "STOPPED"]  # the last is by a sweep, on purpose


class RunRecord(Record):
    format_version: int = FORMAT_VERSION
    id: str
    name: str
    experiment: str
    started: float
    settings: dict[str, Any]  # the config's identity, the data's fingerprint and the weights' checksum
    recipe: str | None = None
    data: str | None = None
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
    def __init__(self, path: Path) -> None:
        self.path = path

    def record(self) -> RunRecord | None:
        path = self.path / "run.json"
        return RunRecord.model_validate(read_versioned(path, FORMAT_VERSION)) if path.is_file() else None

    def write_record(self, record: RunRecord) -> None:
        write_json(self.path / "run.json", record.model_dump(mode="json"))

    def metrics(self) -> dict[str, dict[str, float]] | None:
        """None until the run is finished."""
        path = self.path / "metrics.json"
        return read_json(path) if path.is_file() else None

    def store(self) -> Path:
        record = self.record()
        return Path(record.stages) if record and record.stages else self.path / "stages"

    def sweep(self) -> SweepIndex | None:
        path = self.path / "sweep.json"
        return SweepIndex.model_validate(read_versioned(path, FORMAT_VERSION)) if path.is_file() else None

    def write_sweep(self, index: SweepIndex) -> None:
        write_json(self.path / "sweep.json", index.model_dump(mode="json"))

    def trial(self, name: str) -> "RunFolder":
        return RunFolder(self.path / "trials" / name)

    @property
    def summary(self) -> Path:
        """The Markdown that describes the run in MLflow."""
        return self.analyses / "summary.md"

    @property
    def analyses(self) -> Path:
        return self.path / "analyses"

    def analysis_points(self) -> list[Point]:
        documents = [read_versioned(path, FORMAT_VERSION) for path in sorted(self.analyses.glob("*.json"))]
        return [Point(**point) for document in documents for point in document["points"]]

    def history(self, offset: int = 0) -> tuple[list[Point], int]:
        """The whole lines after a byte offset, and the offset after them."""
        path = self.path / "history.jsonl"
        if not path.is_file():
            return [], offset
        with path.open("rb") as file:
            file.seek(offset)
            lines = [line for line in file if line.endswith(b"\n")]
        points = []
        for line in lines:
            try:
                points.append(Point(**json.loads(line)))
            except ValueError:
                continue  # torn by a power cut; the finished stage supplies the point again
        return points, offset + sum(map(len, lines))


class Journal:
    """Appends each point of a run's curves once, though a resume replays steps."""

    def __init__(self, folder: RunFolder) -> None:
        self.path = folder.path / "history.jsonl"
        points = folder.history()[0]
        self._seen = {(point.step, *point.values) for point in points}
        write_text(self.path, "".join(map(_line, points)))  # without any half-written line

    def add(self, point: Point) -> None:
        if (key := (point.step, *point.values)) not in self._seen:
            self._seen.add(key)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(_line(point))


def _line(point: Point) -> str:
    return json.dumps(dataclasses.asdict(point)) + "\n"
