"""Stores the result of an analysis in a run's folder and in MLflow."""

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cbm_core.events import Emit, Notice, Point
from cbm_core.storage.files import PathLike, is_writable, to_location, write_json, write_text
from cbm_core.storage.spreadsheets import as_csv
from cbm_distributed.run_folder import FORMAT_VERSION, RunFolder
from cbm_distributed.tracking.session import tracked, tracking_uri

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Analysis:
    """A result about a run, in the forms in which it is stored."""

    name: str  # the stem of its files. It replaces an earlier analysis of the same name
    result: Mapping[str, Any]  # for the JSON file
    table: Sequence[Mapping[str, Any]]  # the rows of the CSV file
    series: Sequence[Mapping[str, Any]]  # metrics for MLflow, one mapping for each step. Only floats are sent
    plot: "Callable[[], Figure]"  # draws the PNG file

    def save(self, run: RunFolder) -> None:
        """Write the CSV, PNG and JSON files into the folder `analyses` of `run`."""
        from cbm_jobs.common.figure_files import save_figure  # matplotlib is slow to import, and `predict` needs none

        stem = run.analyses / self.name
        write_text(stem.with_suffix(".csv"), as_csv(self.table))
        save_figure(self.plot(), stem.with_suffix(".png"))
        points = []
        for step, row in enumerate(self.series):
            values = {f"{self.name}/{key}": value for key, value in row.items() if isinstance(value, float)}
            points.append(dataclasses.asdict(Point(step, time.time(), values)))
        write_json(stem.with_suffix(".json"), {"format_version": FORMAT_VERSION, **self.result, "points": points})


def store_analyses(analyses: Analysis | Sequence[Analysis], run: PathLike, emit: Emit) -> None:
    """Save analyses in a run's folder, and upload them to MLflow. If the folder is read-only, only warn.

    Args:
        analyses: One analysis, or several, which are then uploaded together.
        run: The run's folder.
        emit: Receives a notice that names the files.
    """
    folder = RunFolder(to_location(run))
    if not is_writable(folder.path):
        emit(Notice(f"{run} is read-only, so this result is not stored.", warning=True))
        return
    for analysis in [analyses] if isinstance(analyses, Analysis) else analyses:
        analysis.save(folder)
        emit(Notice(f"The table and the plot are {run}/analyses/{analysis.name}.csv and .png."))
    upload_analyses(folder, emit)


def upload_analyses(folder: RunFolder, emit: Emit) -> None:
    """Upload the analyses in a run's `folder` that MLflow does not have yet. `emit` receives any warning."""
    if folder.record() is not None:
        with tracked(folder.path, tracking_uri(), emit):
            pass  # the end of a tracking session uploads what is new
