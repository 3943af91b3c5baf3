"""`cbm evaluate`."""

from functools import partial

from cbm_core.errors import UserError
from cbm_core.files import PathLike, local_path
from cbm_core.metrics import Metrics
from cbm_core.saved_model import load_model
from cbm_core.schema import schema_for_scoring
from cbm_distributed.resources import resolve_resources, run_on_workers
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker import evaluate_run
from cbm_jobs.terminal import terminal
from cbm_shards.dataset import Dataset


def evaluate(
    run: PathLike,
    data: PathLike | None = None,
    split: str = "test",
    *,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> Metrics:
    """Score a finished run on a split of its own data, or of other data with the same names."""
    model = load_model(run)
    dataset = training_data(run) if data is None else Dataset(data)
    dataset.split(split)
    dataset.verify(checksums=False)
    schema = schema_for_scoring(model.schema, dataset.schema, model.predictor.predicts_concepts)
    resources = resolve_resources(workers, cpus_per_worker, gpus_per_worker)
    with terminal(quiet) as emit:
        return run_on_workers(partial(evaluate_run, local_path(run), dataset.folder, schema, split), resources, emit)


def training_data(run: PathLike) -> Dataset:
    record = RunFolder(local_path(run)).record()
    if record is None:
        raise UserError(f"{run} does not say what it was trained on. Name the data with --data.")
    if not local_path(record.data).exists():
        raise UserError(f"{run} was trained on {record.data}, which is gone. Name its new place with --data.")
    dataset = Dataset(record.data)
    if dataset.manifest.fingerprint != record.settings["data.fingerprint"]:
        raise UserError(f"{record.data} has changed since {run} was trained on it. To use it anyway, pass --data.")
    return dataset
