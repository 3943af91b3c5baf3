"""Scores a trained model on val and test, and keeps in `scores.json` what the means of `metrics.json` hide.

That is the classes that the model mostly misses, and how much each metric depends on which images were drawn. For the
latter, a split is cut into blocks, and each metric is computed again with each block left out (a grouped jackknife).
The blocks follow from the images' bytes and groups, so all runs on the same images have the same blocks.
"""

import hashlib

import numpy as np
import torch
from numpy.typing import NDArray

from cbm_core.errors import Damaged
from cbm_core.evaluation.confusion import describe_missed_classes, missed_classes
from cbm_core.evaluation.metrics import Metrics, evaluate_predictor
from cbm_core.events import Emit, Notice
from cbm_core.ranks import Worker
from cbm_core.schema import Record
from cbm_core.storage.files import Location, read_record, write_json
from cbm_distributed.worker.stage_runner import TrainedStage
from cbm_shards.format.samples import Samples

FORMAT_VERSION = 1
FILE = "scores.json"
MOST_BLOCKS = 30


class SplitScores(Record):
    """What `scores.json` holds for one split."""

    units: int  # the independent draws: groups, or else distinct images
    blocks: str  # a checksum of which image is in which block
    without_block: dict[str, list[float]]  # for each metric, its value with each block left out in turn
    missed_classes: dict[str, tuple[int, int]]  # for each such class, the numbers of right rows and of all rows


class _ScoresFile(Record):
    """The content of `scores.json`."""

    format_version: int = FORMAT_VERSION
    splits: dict[str, SplitScores]


def score_run(trained: TrainedStage, run: Location, worker: Worker) -> dict[str, Metrics]:
    """Score a trained model on val and test, and write `scores.json`. Every rank must call this.

    Args:
        trained: The run's last stage.
        run: The run's folder.
        worker: This rank.

    Returns:
        The metrics, by split.
    """
    data = trained.stage_data
    predictor = trained.method.predictor
    is_leader = worker.ranks.is_leader
    metrics = {"val": trained.val} if trained.val else {}
    splits: dict[str, SplitScores] = {}
    for split in ("val", "test"):
        if split not in data.dataset.manifest.splits or (split == "val" and data.config.retrain):
            continue  # a retrained model has trained on val, and has the val metrics of its first pass
        samples = data.samples(split, as_features=False)
        units = sampling_units(samples)
        blocks = units % MOST_BLOCKS
        scores = evaluate_predictor(
            predictor,
            data.dataset.schema,
            data.evaluation_loader(split),
            worker.ranks,
            worker.emit,
            split,
            data.config.metrics,
            per_class=True,
            blocks=torch.from_numpy(blocks[samples.annotations.images]) if is_leader else None,
        )
        metrics.setdefault(split, scores.metrics)
        splits[split] = SplitScores(
            units=int(units.max()) + 1,
            blocks=_checksum(_content_keys(samples), blocks),
            without_block=scores.without_block or {},
            missed_classes=missed_classes((scores.per_class or {}).get("label", {})),
        )
    if is_leader:
        write_split_scores(run, splits)
    return metrics


def sampling_units(samples: Samples) -> NDArray[np.int64]:
    """Return the number of each image's independent unit: its group, or else the image itself.

    Units are numbered from 0, in an order that does not depend on how the data was packed.
    """
    keys = _content_keys(samples)
    if samples.groups is not None:
        groups = np.unique(samples.groups, return_inverse=True)[1]
        smallest = np.full(len(keys), np.iinfo(np.int64).max)
        np.minimum.at(smallest, groups, keys)
        keys = smallest[groups]
    return np.unique(keys, return_inverse=True)[1]


def _content_keys(samples: Samples) -> NDArray[np.int64]:
    """Return a number for each image that depends only on its bytes: its size and its CRC-32."""
    keys: NDArray[np.int64] = samples.index["size"] << 32 | samples.index["crc32"]
    return keys


def _checksum(keys: NDArray[np.int64], blocks: NDArray[np.int64]) -> str:
    """Return a checksum of which image is in which block, whatever the order of the images."""
    pairs = np.stack([keys, blocks], 1)[np.lexsort([blocks, keys])]
    return hashlib.sha256(pairs.astype("<i8").tobytes()).hexdigest()[:16]


def write_split_scores(run: Location, splits: dict[str, SplitScores]) -> None:
    """Write the scores of `splits` to `scores.json` in the folder `run`."""
    write_json(run / FILE, _ScoresFile(splits=splits).model_dump(mode="json"))


def read_split_scores(run: Location) -> dict[str, SplitScores]:
    """Return the scores in the folder `run`, by split.

    The result is empty if `scores.json` is missing or damaged. Comparisons then give wider intervals.
    """
    try:
        return read_record(run / FILE, _ScoresFile, FORMAT_VERSION).splits if (run / FILE).is_file() else {}
    except Damaged:
        return {}


def warn_of_missed_classes(run: Location, emit: Emit) -> None:
    """Warn of the classes that the finished run in `run` mostly gets wrong, on test or else on val."""
    splits = read_split_scores(run)
    split = "test" if "test" in splits else "val"
    if split in splits and (missed := splits[split].missed_classes):
        remedy = "`cbm evaluate --per-class` shows what the model says instead."
        emit(Notice(f"{describe_missed_classes(missed, split)} {remedy}", warning=True))
