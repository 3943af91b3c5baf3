"""Imports CIFAR-10N: three crowd workers' labels for each of CIFAR-10's training images."""

from pathlib import Path

import numpy as np
import pandas as pd

from cbm_core.errors import UserError, check_choice
from cbm_core.schema import PrivilegedKind
from cbm_shards.format.source import Source
from cbm_shards.importers.cifar_files import CifarOptions, find_file, read_cifar, relabelled_source
from cbm_shards.importers.pickled_arrays import read_arrays
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import read_table

ROUNDS = (1, 2, 3)
COMBINED = {"worst": "worse_label", "aggregate": "aggre_label"}
LABELS = ("all", *(f"random{number}" for number in ROUNDS), *COMBINED)
SIDE_INFO = "side_info_cifar10N.csv"
IMAGES_PER_TASK = 10
PRIVILEGED: dict[str, PrivilegedKind] = {"annotator": "categorical", "work_seconds": "numeric"}


def import_cifar10n(source: Path, labels: str, options: CifarOptions) -> Source:
    """Import CIFAR-10N, with each label's worker and work time if side_info_cifar10N.csv is beside or above it.

    Args:
        source: CIFAR-10_human.pt, or its folder.
        labels: One of `LABELS`. For "worst" and "aggregate", we take the first worker who gave that label.
        options: Where CIFAR-10 is, the share of val, and the seed.

    Returns:
        The images and their annotations, ready to pack.
    """
    check_choice("--labels", labels, LABELS)
    path = find_file(source, "CIFAR-10_human.pt")
    keys = ["clean_label", *(f"random_label{number}" for number in ROUNDS), *COMBINED.values()]
    label_sets = dict(zip(keys, read_arrays(path, keys), strict=True))
    cifar = read_cifar(options.cifar, path)
    truth = cifar["train"].labels
    if not np.array_equal(label_sets["clean_label"], truth):
        raise UserError(f"clean_label in {path} differs from CIFAR-10's training labels, so the files do not match.")
    for key, given in label_sets.items():
        if given.shape != truth.shape or not np.isin(given, range(10)).all():
            raise UserError(f"In {path}, {key} does not hold a label from 0 to 9 for each image.")

    rows = pd.concat(
        pd.DataFrame({"position": np.arange(len(truth)), "round": number, "label": label_sets[f"random_label{number}"]})
        for number in ROUNDS
    )
    side_info = next(filter(Path.is_file, [path.parent / SIDE_INFO, path.parent.parent / SIDE_INFO]), None)
    if side_info:
        rows = rows.assign(task=rows["position"] // IMAGES_PER_TASK).merge(_read_workers(side_info, len(truth)))
    rows = rows.sort_values(["position", "round"])
    if labels in COMBINED:  # such a label is one of the three, and goes with the first worker who gave it
        rows = rows[rows["label"] == label_sets[COMBINED[labels]][rows["position"]]].drop_duplicates("position")
        if unexplained := len(truth) - len(rows):
            raise UserError(
                f"In {path}, {COMBINED[labels]} is none of the three workers' labels for {unexplained:,} images."
            )
    elif labels != "all":
        rows = rows[rows["round"] == int(labels.removeprefix("random"))]
    warnings = [] if side_info else [f"There is no {SIDE_INFO} beside {path.name}, so no privileged information."]
    return relabelled_source(rows, PRIVILEGED if side_info else {}, cifar["train"], cifar["test"], options, warnings)


def _read_workers(path: Path, images: int) -> pd.DataFrame:
    """Return the worker and the work time for each round of each task. A task is ten of the `images`."""
    table = read_table(path)
    problems = Problems(str(path))
    headers = {number: (f"Worker{number}-id", f"Work-time-in-seconds-{number}") for number in ROUNDS}
    table.require(["Image-batch", *(header for pair in headers.values() for header in pair)], problems)
    tasks = {f"{first}--{first + 9}": first // IMAGES_PER_TASK for first in range(0, images, IMAGES_PER_TASK)}
    batches = table.column("Image-batch").astype(str)
    cells.report_rows(
        batches, ~batches.isin(tasks) | batches.duplicated(), "Image-batch is unknown or repeated", "", problems
    )
    problems.add_cases("No row has the Image-batch", sorted(tasks.keys() - set(batches), key=tasks.__getitem__))
    rounds = [
        pd.DataFrame(
            {
                "task": batches.map(tasks),
                "round": number,
                "annotator": table.column(worker)
                .astype(object)
                .mask(table.column(worker).map(cells.is_missing).astype(bool)),
                "work_seconds": cells.parse_numbers(table.column(seconds), "", problems, expected="a number"),
            }
        )
        for number, (worker, seconds) in headers.items()
    ]
    workers = pd.concat(rounds)
    cells.check_spellings(workers["annotator"].rename("Worker-id"), problems)
    problems.raise_if_any()
    return workers
