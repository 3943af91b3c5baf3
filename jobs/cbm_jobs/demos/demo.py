"""`cbm demo`: trains three methods on synthetic images, and compares them."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from cbm_core.evaluation.metrics import Metrics
from cbm_core.events import Notice
from cbm_core.storage.files import PathLike, local_path
from cbm_distributed.launch.cluster import ray_session
from cbm_distributed.launch.environment import temporary_environment
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.tracking.session import tracking_uri
from cbm_jobs.answers.intervene import intervene
from cbm_jobs.common.parameter_types import OutputFolder
from cbm_jobs.common.tables import print_table
from cbm_jobs.common.terminal import terminal
from cbm_jobs.data.pack import pack_table
from cbm_jobs.demos import synthetic
from cbm_jobs.runs.train import train
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.manifest import MANIFEST

WORKERS = 2
SETTINGS = {
    "backbone.name": "small-cnn",
    "image_size": synthetic.IMAGE_SIZE,
    "epochs": 10,
    "optimizer.lr": 0.003,
}
RECIPE_SETTINGS = {"joint": {"method.concept_weight": 1.0}}  # λ multiplies a sum, and here are only four concepts
SIDE_INFORMATION = {"baseline": "none", "joint": "concepts", "tram": "who gave each label"}


def run_demo(out: OutputFolder = "cbm-demo", *, quiet: bool = False) -> dict[str, dict[str, Metrics]]:
    """Draw a synthetic data set, train three methods on it with Ray Train, and correct one with simulated answers.

    Args:
        out: The folder for the demo's data, its runs and its mlflow.db.
        quiet: Show only warnings.

    Returns:
        The metrics by recipe and split. `result["joint"]["after_answers"]` has the test accuracy with the answers as
        `evidence` and as an `override`.
    """
    folder = local_path(out)
    data = folder / "synthetic-shapes"
    # The demo is local even where a cluster or a team's server is set up, and keeps to its own folder.
    unset = dict.fromkeys(("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"))
    with terminal(quiet) as emit, temporary_environment(unset):
        os.environ["MLFLOW_TRACKING_URI"] = tracking_uri(folder)
        if not (data / MANIFEST).exists():
            emit(Notice(f"Drawing and packing {sum(synthetic.COUNTS.values()):,} synthetic images."))
            table = synthetic.draw_table(folder / "synthetic-source")
            pack_table(
                table,
                data,
                image="image",
                label="label",
                split="split",
                concepts="*",
                privileged="annotator",
                quiet=quiet,
            )
        with ray_session(resolve_resources(WORKERS, 1, 0), emit):
            results = {
                recipe: train(
                    recipe,
                    data,
                    folder / "runs" / recipe,
                    {**SETTINGS, **RECIPE_SETTINGS.get(recipe, {})},
                    workers=WORKERS,
                    cpus_per_worker=1,
                    gpus_per_worker=0,
                    quiet=quiet,
                )
                for recipe in SIDE_INFORMATION
            }
        answers = synthetic.simulated_answers(Dataset(data))
        interventions = intervene(
            folder / "runs/joint", "informative", answers=answers, use="evidence", gpus_per_worker=0, quiet=True
        )
    results["joint"]["after_answers"] = {use: curve[-1]["accuracy"] for use, curve in interventions["curves"].items()}
    return results


def print_comparison(out: PathLike, results: dict[str, dict[str, Metrics]]) -> None:
    """Print the `results` of `run_demo`, and the commands that show more of the demo in the folder `out`."""
    baseline = results["baseline"]["test"]["accuracy"]
    rows = []
    for recipe, metrics in results.items():
        test = metrics["test"]
        gain = f"{100 * (test['accuracy'] - baseline):+.1f} points" if recipe != "baseline" else ""
        concepts = f"{test['concept_error']:.1%}" if "concept_error" in test else ""
        rows.append([recipe, SIDE_INFORMATION[recipe], f"{test['accuracy']:.1%}", gain, concepts])
    annotators = f"{synthetic.ANNOTATORS} simulated annotators, {synthetic.CARELESS} of them careless"
    print(f"\nSynthetic shapes, labelled by {annotators}.")
    print("Each model is tested on images alone, against the true labels.")
    print_table(["method", "side information", "accuracy", "gain", "concept error"], rows)
    before = results["joint"]["test"]["accuracy"]
    after = results["joint"]["after_answers"]
    print(f"\nA simulated person tells joint each colour and shape, {synthetic.MISTAKE_RATE:.0%} of them wrongly.")
    uses = {
        "no answers": before,
        "answers override the concepts": after["override"],
        "answers are evidence": after["evidence"],
    }
    print_table(["joint", "accuracy"], [[use, f"{accuracy:.1%}"] for use, accuracy in uses.items()])
    command = "cbm" if shutil.which("cbm") else os.path.relpath(Path(sys.executable).with_name("cbm"))
    page = [command, "report", f"{out}/runs/joint", "--out", "report.html"]
    print(f"\nCompare the runs in MLflow:  {shlex.join([command, 'ui', str(out)])}")
    print(f"Correct the model yourself:  {shlex.join(page)}")
