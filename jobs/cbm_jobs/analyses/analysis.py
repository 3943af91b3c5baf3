"""What the analyses of a finished run share: its data, and a record in its folder and in MLflow."""

import dataclasses
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from cbm_core.config import RunConfig
from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice, Point
from cbm_core.ranks import Worker
from cbm_core.saved.model import read_card
from cbm_core.schema import Schema
from cbm_core.storage.files import Location, PathLike, is_writable, locate, write_json, write_text
from cbm_core.storage.spreadsheets import as_csv
from cbm_distributed.launch.launcher import launcher_for
from cbm_distributed.launch.resources import Resources
from cbm_distributed.launch.shared_storage import after_checking
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import FORMAT_VERSION, RunFolder
from cbm_distributed.tracking.session import tracked, tracking_uri
from cbm_distributed.worker.stage_data import chosen_samples
from cbm_jobs.common.terminal import terminal
from cbm_jobs.runs.seen_images import inherited_by, refuse_untraced, seen_by, unseen_data
from cbm_shards.format.cache_space import cache_home
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.image_identity import content_keys
from cbm_shards.format.manifest import MANIFEST

if TYPE_CHECKING:
    from matplotlib.figure import Figure

T = TypeVar("T")


@dataclass(frozen=True)
class Analysis:
    name: str  # one of the same name replaces it
    result: Mapping[str, Any]
    table: Sequence[Mapping[str, Any]]
    series: Sequence[Mapping[str, Any]]  # MLflow's metrics, step by step
    plot: "Callable[[], Figure]"

    def save(self, run: RunFolder) -> None:
        from cbm_jobs.common.figure_files import save_figure  # matplotlib is slow to import, and `predict` needs none

        stem = run.analyses / self.name
        write_text(stem.with_suffix(".csv"), as_csv(self.table))
        save_figure(self.plot(), stem.with_suffix(".png"))
        points = [
            Point(step, time.time(), {f"{self.name}/{k}": v for k, v in row.items() if isinstance(v, float)})
            for step, row in enumerate(self.series)
        ]
        document = {"format_version": FORMAT_VERSION, **self.result, "points": list(map(dataclasses.asdict, points))}
        write_json(stem.with_suffix(".json"), document)


def record(analysis: Analysis, run: PathLike, emit: Emit) -> None:
    folder = RunFolder(locate(run))
    if not is_writable(folder.path):
        emit(Notice(f"{run} is read-only, so this result is not stored.", warning=True))
        return
    analysis.save(folder)
    emit(Notice(f"The table and the plot are {run}/analyses/{analysis.name}.csv and .png."))
    deliver_analyses(folder, emit)


def deliver_analyses(folder: RunFolder, emit: Emit) -> None:
    if folder.record() is not None:
        with tracked(folder.path, tracking_uri(), emit):
            pass


def launch_for(run: PathLike, dataset: Dataset, resources: Resources) -> Launch:
    """Its workers first make sure that they see the run and the data."""
    marks = [path for path in (locate(run) / "model.json", dataset.folder / MANIFEST) if isinstance(path, Path)]

    def launch(job: Callable[[Worker], T], emit: Emit) -> T:
        return launcher_for(resources).run(partial(after_checking, marks, job), emit)

    return launch


@contextmanager
def feature_store(run: RunFolder) -> Iterator[Location]:
    """A finished run may have been moved away from its shared stages, or be read-only."""
    if store := _lasting_store(run):
        yield store
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)


def _lasting_store(run: RunFolder) -> Location | None:
    if run.store().is_dir() and is_writable(run.store()):
        return run.store()
    return run.path / "stages" if is_writable(run.path) else None


def data_of(run: PathLike, data: PathLike | None) -> tuple[Dataset, str]:
    """The given data or else the run's own, and a suffix that tells its analyses from those on the run's own."""
    known, is_named = RunFolder(locate(run)).record(), data is not None
    if data is None:
        if known is None or known.data is None:
            raise UserError(f"{run} does not say what it was trained on. Name the data with --data.")
        if not locate(known.data).exists():
            raise UserError(f"{run} was trained on {known.data}, which is gone. Name its new place with --data.")
        data = known.data
    dataset = Dataset(data)
    fingerprint = dataset.manifest.fingerprint
    is_own = known is not None and fingerprint == known.settings.get("data.fingerprint")
    if not (is_named or is_own):
        raise UserError(f"{dataset.folder} has changed since {run} was trained on it. To use it anyway, pass --data.")
    dataset.verify(checksums=False)
    if (count := dataset.manifest.changed_images) and read_card(run).image_reading == "raw":
        warnings.warn(
            f"{run} was trained on data of format 1, which ignored transparency and TIFF tags. {count:,} images of "
            f"{dataset.folder} have them applied, so they look different from those that it knows.",
            stacklevel=1,
        )
    return dataset, "" if is_own else f"-{re.sub(r'[^A-Za-z0-9_-]', '_', dataset.folder.name)[:40]}-{fingerprint[:6]}"


def data_to_score(run: PathLike, data: PathLike | None, split: str | None, quiet: bool) -> tuple[Dataset, str]:
    """As `data_of`, but without the val and test images that the model has trained on. `split` must keep some."""
    folder, (dataset, suffix) = RunFolder(locate(run)), data_of(run, data)
    if split:
        dataset.split(split)
    if split == "val" and not suffix and read_card(run).config.retrain:
        raise UserError(f"{run} has trained on every val image, as retrain=true asks. Score the test split.")
    with terminal(quiet) as emit:
        if suffix:
            refuse_untraced(seen := seen_by(folder))
        else:  # packing keeps the run's own splits apart
            seen = inherited_by(folder)
        unseen = unseen_data(dataset, seen, _lasting_store(folder) or cache_home(), emit)
    if split and split not in unseen.manifest.splits:
        raise UserError(f"{run} has trained on every {split} image of {dataset.folder}, so a score would mean nothing.")
    return unseen, suffix


def warn_if_model_labelled(model: Schema, data: Schema | None, emit: Emit) -> None:
    if data and (note := data.labelling_note):
        emit(Notice(f"{note} Scores of concepts, and recorded values, are against that model's labels.", warning=True))
    elif note := model.labelling_note:
        emit(Notice(note, warning=True))


def warn_if_trained_on(run: PathLike, config: RunConfig, dataset: Dataset, split: str, emit: Emit) -> None:
    """For what `data_to_score` leaves in: val after `retrain`, and copies in splits that packing did not check."""
    if split == "train":
        return
    try:
        own = data_of(run, None)[0]
    except UserError:  # the run's own data is gone
        return
    splits = [chosen_samples(own.samples(name), name, config) for name in ("train", "val")[: 1 + config.retrain]]
    scored, *trained = content_keys([dataset.samples(split), *splits])
    if seen := np.isin(scored, np.concatenate(trained)).sum():
        emit(Notice(f"The model was trained on {seen:,} of these {len(scored):,} {split} images.", warning=True))
