"""The job behind `cbm probe`, which fits a linear probe for the concepts to each layer of a model."""

from functools import partial
from typing import cast

from cbm_core.errors import UserError
from cbm_core.evaluation.probes import concept_cost
from cbm_core.events import Emit
from cbm_core.saved.model import load_model
from cbm_core.saved.run_address import find_run
from cbm_core.storage.files import Location, to_location
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.launch.tasks import Launch
from cbm_jobs.analyses.analysis import Analysis, store_analyses
from cbm_jobs.analyses.display import probe_table
from cbm_jobs.analyses.results import ProbeResult
from cbm_jobs.analyses.run_data import make_launch, open_data_to_score, warn_if_model_labelled, warn_if_trained_on
from cbm_jobs.analyses.worker import fit_layer_probes
from cbm_jobs.common import plots
from cbm_jobs.common.parameter_types import DataPath, RunPath
from cbm_jobs.common.terminal import terminal
from cbm_shards.format.dataset import Dataset


def probe(
    run: RunPath,
    *,
    data: DataPath | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> ProbeResult:
    """Measure how well a linear probe can read the data's concepts from each layer of a trained model.

    The probes are fitted on train, and scored on val and test. The model itself need not predict concepts. Of a
    large split, a stratified sample is used: 16,384 rows of train, and 8,192 of val and of test.

    Args:
        run: A finished run's folder, a sweep's folder for its winner, or an MLflow address such as models:/birds/1.
        data: A packed data set with concepts. By default, the one that the run was trained on.
        workers: The number of data-parallel workers. More than one runs on Ray Train.
        cpus_per_worker: The CPU cores of each worker. By default, an equal share of the machine's cores.
        gpus_per_worker: The GPUs of each worker. By default 1 if this machine has a GPU, and otherwise 0.
        quiet: Show only warnings.

    Returns:
        The concept metrics of each layer, and the layer that does best on val.

    Raises:
        UserError: If the data has no concepts, no train split, or no split to score on.
    """
    run = find_run(run)
    config = load_model(run).config
    dataset, suffix = open_data_to_score(run, data, None, quiet)
    splits = dataset.manifest.splits
    dataset.schema.require_images("Probing a backbone's layers")
    if not dataset.schema.concepts:
        raise UserError(f"{dataset.folder} has no concepts to probe for. Name data that has some with --data.")
    if "train" not in splits or len(splits) < 2:
        raise UserError("Probes need a train split to be fitted on, and a val or test split to be scored on.")
    launch = make_launch(run, dataset, resolve_resources(workers, cpus_per_worker, gpus_per_worker))
    with terminal(quiet) as emit:
        warn_if_model_labelled(dataset.schema, dataset.schema, emit)
        for split in splits:
            warn_if_trained_on(run, config, dataset, split, emit)
        analysis = probe_analysis(to_location(run), dataset, f"probe{suffix}", launch, emit)
        store_analyses(analysis, run, emit)
    return cast(ProbeResult, analysis.result)


def probe_analysis(
    run: Location, dataset: Dataset, name: str, launch: Launch, emit: Emit, layer: str | None = None
) -> Analysis:
    """Fit the probes on the workers, and return their scores as an analysis that is not saved yet.

    Args:
        run: The run's folder.
        dataset: Data with concepts, a train split and at least one more.
        name: The name for the analysis.
        launch: Runs a job on the workers.
        emit: Receives the progress.
        layer: The only layer to probe. By default, all are probed.
    """
    splits = dataset.manifest.splits
    layers, counts = launch(partial(fit_layer_probes, run, dataset.folder, layer), emit)
    best = min(layers, key=lambda scores: concept_cost(scores["val"]))["layer"] if "val" in splits else None
    result: ProbeResult = {
        "layers": layers,
        "best": best,
        "split": "test" if "test" in splits else "val",
        "counts": counts,
    }
    table = probe_table(result)
    title = f"{run.name}: linear probes, on {result['split']}"
    plot = partial(plots.bar_chart, table, "layer", ["concept_error", "concept_auc", "concept_rmse"], title)
    return Analysis(name, result, table, table, plot)
