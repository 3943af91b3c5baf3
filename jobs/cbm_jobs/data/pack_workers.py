"""Runs an importer and packs what it has read, in this process or on several workers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cbm_core.errors import short_list
from cbm_core.events import Notice
from cbm_core.machine import usable_cores
from cbm_core.ranks import Worker
from cbm_core.storage.files import Location
from cbm_distributed.launch.launcher import launcher_for
from cbm_distributed.launch.resources import is_on_cluster, resolve_resources
from cbm_distributed.launch.shared_storage import check_markers, run_after_checking_markers, storage_markers
from cbm_distributed.worker.team import RankTeam
from cbm_jobs.common.terminal import terminal
from cbm_shards.format.manifest import UNLABELLED
from cbm_shards.format.source import Source, concept_column
from cbm_shards.packing.destination import SKIPPED
from cbm_shards.packing.pack import pack
from cbm_shards.packing.work import PackingWork
from cbm_shards.problems import bullet_list


@dataclass(frozen=True)
class PackingJob:
    """Everything that one `cbm pack` command does."""

    read_source: Callable[[PackingWork], Source]  # the importer
    out: Location
    max_side: int | None
    seed: int
    inputs: Sequence[object] = ()  # what the importer reads. The workers must see those that are local paths

    def run(self, quiet: bool, workers: int = 1, cpus_per_worker: int | None = None) -> None:
        """Pack the data set, and show the progress unless `quiet`. A single worker is this process."""
        with terminal(quiet) as emit:
            if workers == 1 and (cpus_per_worker is None or cpus_per_worker > 0):
                self._pack(PackingWork(self.out, emit, cpus_per_worker))
                return
            resources = resolve_resources(workers, cpus_per_worker, gpus_per_worker=0)  # or refuses the numbers
            if not is_on_cluster():  # OMP_NUM_THREADS does not limit the decoding of images
                resources = replace(resources, cpus_per_worker=cpus_per_worker or max(1, usable_cores() // workers))
            # The data set's folder must be empty, so its marker lies beside it.
            written = [self.out.parent] if isinstance(self.out, Path) and is_on_cluster() else []
            read = [path for path in self.inputs if isinstance(path, Path) and path.exists()]
            with storage_markers(None, *written) as marks:
                job = partial(run_after_checking_markers, marks, partial(self._pack_on_worker, read))
                launcher_for(resources).run(job, emit)

    def _pack_on_worker(self, read: Sequence[Path], worker: Worker) -> None:
        """On the leader, read the input and hand out tasks. On any other rank, do those tasks."""
        for path in read:
            check_markers([path], shown=path)
        team = RankTeam(worker.ranks)
        if worker.ranks.is_leader:
            self._pack(PackingWork(self.out, worker.emit, worker.threads, team))
            team.dismiss()
        else:
            team.follow()

    def _pack(self, work: PackingWork) -> None:
        """Run the importer, show its remarks and warnings, and write the data set."""
        with work:
            source = self.read_source(work)
            for text in source.remarks:
                work.emit(Notice(text))
            for text in (*source.notes, *_training_warnings(source)):
                work.emit(Notice(text, warning=True))
            pack(source, self.out, self.max_side, self.seed, work=work)
        if source.skipped:
            heading = f"{len(source.skipped):,} images are left out, with their rows. {self.out / SKIPPED} lists them"
            reasons = [f"{name}: {reason}" for name, reason in source.skipped.items()]
            work.emit(Notice(bullet_list(heading, reasons), warning=True))


def _training_warnings(source: Source) -> Iterator[str]:
    """Yield a warning if there is no val split, or if a class or a concept has no training rows."""
    schema = source.schema
    rows = source.rows
    is_train = rows["split"] == "train"
    if not is_train.any():
        return
    if not (rows["split"] == "val").any():
        yield "There is no val split, so no epoch can be chosen and no accuracy promised. --val-fraction 0.1 draws one."
    trained = set(rows["label"][is_train].unique()) if schema.label.classes else set()
    if untrained := [name for name in schema.label.classes if name not in trained]:
        yield f"These classes have no training rows: {short_list(untrained)}."
    teaches_concepts = is_train | (rows["split"] == UNLABELLED)
    names = [concept.name for concept in schema.concepts]
    if blank := [name for name in names if rows[concept_column(name)][teaches_concepts].isna().all()]:
        yield f"These concepts have no value in any training row, so they cannot be learnt: {short_list(blank)}."
