"""What every rank runs, in the calling process or under Ray Train alike."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from cbm_core.checkpoints import Checkpoints, Cursor
from cbm_core.config import RunConfig
from cbm_core.events import Emit, Notice, ignore
from cbm_core.files import write_json
from cbm_core.loop import Loop, Splits
from cbm_core.method import Method
from cbm_core.metrics import Metrics, evaluate, selection_metric
from cbm_core.ranks import Ranks
from cbm_core.saved_model import SavedModel, create_method, load_model
from cbm_core.schema import Schema
from cbm_core.stages import Stage
from cbm_core.tensor_files import load_tensors, save_tensors, tensors_checksum
from cbm_shards.dataset import Dataset
from cbm_shards.features import standardise, stored_features
from cbm_shards.loader import FeatureLoader, Loader

LoaderT = TypeVar("LoaderT", bound=Loader)


@dataclass(frozen=True)
class Worker:
    ranks: Ranks
    threads: int
    emit: Emit = ignore


def preflight(config: RunConfig, dataset: Dataset) -> str | None:
    """Find mistakes and download weights once, before any worker starts. Return the weights' checksum."""
    dataset.verify(checksums=False)
    _loader(Loader, dataset, "train", config, Worker(Ranks(), threads=1), training=True)
    method = create_method(config, dataset.schema)
    selection_metric(config, dataset.schema, method.predictor)
    return _pretrained_checksum(method, config)


def train_run(config: RunConfig, data: Path, run: Path, store: Path, worker: Worker) -> dict[str, Metrics]:
    """Build or reuse the run's stages, then write its model and, last, its metrics."""
    dataset = Dataset(data)
    with _torch_settings(config, worker):
        method = create_method(config, dataset.schema)
        stage = Stage(store, config.method.name, _stage_inputs(method, config, dataset))
        _place(method, config, worker.ranks)
        feed = _Feed(method, config, dataset, store, worker)
        stored = stage.ensure(lambda: _fit(method, feed, stage), worker.ranks, worker.emit)
        cursor = Cursor.model_validate(stored)
        method.load_state_dict(load_tensors(stage.folder / "weights.safetensors"))
        for point in cursor.history:  # some may be from before a crash, or from another run
            worker.emit(point)
        worker.emit(Notice(f"Kept epoch {cursor.kept_epoch}."))
        metrics: dict[str, Metrics] = {
            split: evaluate(method.predictor, dataset.schema, feed.evaluation(split), worker.ranks, worker.emit, split)
            for split in ("val", "test")
            if split in dataset.manifest.splits
        }
    if worker.ranks.leads:
        SavedModel(method.predictor, dataset.schema, config, cursor.kept_epoch).save(run)
        write_json(run / "metrics.json", metrics)
    return metrics


def evaluate_run(run: Path, data: Path, schema: Schema, split: str, worker: Worker) -> Metrics:
    model = load_model(run)
    with _torch_settings(model.config, worker):
        model.predictor.encoder.place(worker.ranks.device, model.config.precision, ranks=1)
        model.predictor.to(worker.ranks.device)
        loader = _loader(Loader, Dataset(data, schema), split, model.config, worker, training=False)
        return evaluate(model.predictor, schema, loader, worker.ranks, worker.emit, split)


def _pretrained_checksum(method: Method[Any], config: RunConfig) -> str | None:
    """A hub may serve other weights under the same name. Random ones are fixed by the seed."""
    return tensors_checksum(method.predictor.encoder.network.state_dict()) if config.backbone.pretrained else None


def _stage_inputs(method: Method[Any], config: RunConfig, dataset: Dataset) -> dict[str, Any]:
    return {
        "config": config.identity(),
        "data": dataset.manifest.fingerprint,
        "method_version": method.version,
        "weights": _pretrained_checksum(method, config),
    }


def _place(method: Method[Any], config: RunConfig, ranks: Ranks) -> None:
    method.predictor.encoder.place(ranks.device, config.precision, ranks.size)
    method.to(ranks.device)


def _fit(method: Method[Any], feed: "_Feed", stage: Stage) -> dict[str, Any]:
    config, dataset, worker = feed.config, feed.dataset, feed.worker
    if config.backbone.frozen:
        standardise(method.predictor.encoder, feed.features("train"))
    method.prepare(dataset.tables("train").annotations)
    val = feed.evaluation("val") if "val" in dataset.manifest.splits else None
    splits = Splits(dataset.schema, feed.training(), val)
    cursor = Loop(method, config, splits, Checkpoints(stage.scratch), worker.ranks, worker.emit).run()
    if worker.ranks.leads:
        save_tensors(stage.folder / "weights.safetensors", method.state_dict())
    return cursor.model_dump(mode="json")


class _Feed:
    """Loaders for a stage: stored features wherever the backbone would compute the same again."""

    def __init__(self, method: Method[Any], config: RunConfig, dataset: Dataset, store: Path, worker: Worker) -> None:
        self.encoder = method.predictor.encoder
        self.config, self.dataset, self.store, self.worker = config, dataset, store, worker
        self._features: dict[str, Any] = {}

    def features(self, split: str) -> Any:
        if split not in self._features:
            worker = self.worker
            self._features[split] = stored_features(
                self.encoder, self.config, self.dataset, split, self.store, worker.ranks, worker.threads, worker.emit
            )
        return self._features[split]

    def training(self) -> Loader:
        return self._open("train", training=True)

    def evaluation(self, split: str) -> Loader:
        return self._open(split, training=False)

    def _open(self, split: str, training: bool) -> Loader:
        if not self.config.backbone.frozen or (training and self.config.augment != "none"):
            return _loader(Loader, self.dataset, split, self.config, self.worker, training)
        loader = _loader(FeatureLoader, self.dataset, split, self.config, self.worker, training)
        loader.features = self.features(split)
        return loader


def _loader(
    kind: type[LoaderT], dataset: Dataset, split: str, config: RunConfig, worker: Worker, training: bool
) -> LoaderT:
    ranks = worker.ranks
    fits_in_memory = min(config.batch_size, (config.micro_batch_size or config.batch_size) * ranks.size)
    return kind(
        dataset,
        split,
        batch_size=config.batch_size if training else fits_in_memory,
        image_size=config.image_size,
        augment=config.augment if training else "none",
        seed=config.seed,
        threads=worker.threads,
        shuffle=training,
        drop_last=training and config.drop_last,
        crop_fraction=config.crop_fraction,
        streams=config.streams,
        rank=ranks.rank,
        world_size=ranks.size,
        pin_memory=ranks.device.type == "cuda",
    )


@contextmanager
def _torch_settings(config: RunConfig, worker: Worker) -> Iterator[None]:
    """Restored afterwards, since a lone worker is the user's own process."""
    device = worker.ranks.device
    threads, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    turns_deterministic = config.deterministic and not torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(worker.threads if device.type == "cpu" else 1)  # a GPU's cores are for decoding
    torch.backends.cudnn.benchmark = not config.deterministic
    if turns_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = benchmark
        if turns_deterministic:
            torch.use_deterministic_algorithms(False)
