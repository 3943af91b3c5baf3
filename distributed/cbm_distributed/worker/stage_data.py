"""The samples and loaders of one stage. They use stored features in place of images wherever that is possible."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch

from cbm_core.batch import Batch
from cbm_core.config import RunConfig
from cbm_core.evaluation.collecting import Columns, collect_rows
from cbm_core.methods import method_type
from cbm_core.models.encoder import Encoder, to_unit_range
from cbm_core.models.method import EncodedRows
from cbm_core.ranks import Worker
from cbm_core.storage.files import Location
from cbm_core.training.optimization import train_size
from cbm_distributed.worker.features import FeatureStage
from cbm_distributed.worker.sampling import sample_for_both, take_sample
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.folds import Fold, folds_if_possible
from cbm_shards.format.samples import Features, Samples
from cbm_shards.images.image_reader import Renderer
from cbm_shards.loading.controls import apply_privileged_controls
from cbm_shards.loading.ffcv_reader import FfcvReader, ensure_beton
from cbm_shards.loading.loader import JobLoader

IMAGES_FOR_PIXEL_STATISTICS = 1024  # the first ones, which packing drew at random


def open_loader(
    samples: Samples, config: RunConfig, worker: Worker, training: bool = False, renderer: Renderer | None = None
) -> JobLoader:
    """Return this rank's loader over `samples`.

    Args:
        samples: The images, or their stored features.
        config: Gives the batch size, the image size, the augmentation and the seed.
        worker: This rank.
        training: Whether to shuffle and augment. Otherwise, `micro_batch_size` also limits the batches.
        renderer: Reads the images in place of our own decoders, as FFCV does.
    """
    ranks = worker.ranks
    sizes = config.train_sizes if training else ()
    fits_in_memory = min(config.batch_size, (config.micro_batch_size or config.batch_size) * ranks.size)
    return JobLoader(
        samples,
        ranks.device,
        renderer,
        size_at=partial(train_size, config) if sizes else None,
        batch_size=config.batch_size if training else fits_in_memory,
        image_size=max(sizes, default=config.image_size),
        augment=config.augment if training else "none",
        seed=config.seed,
        threads=worker.decoders,
        shuffle=training,
        drop_last=training and config.drop_last,
        crop_fraction=config.crop_fraction,
        antialias=config.antialias,
        streams=config.streams,
        rank=ranks.rank,
        world_size=ranks.size,
    )


def encode_samples(
    encoder: Encoder, samples: Samples, config: RunConfig, worker: Worker, most: int | None
) -> EncodedRows:
    """Pass samples through an encoder. Every rank must call this.

    Args:
        encoder: The encoder, on the worker's device.
        samples: The images, or their stored backbone features.
        config: Gives the batch size, and the size and crop of the images.
        worker: This rank.
        most: If given, only about this many annotation rows are used. They are the first, which packing drew at random.

    Returns:
        The features, label, concepts and weight of each annotation row, on the CPU.
    """

    def per_row(batch: Batch) -> Columns:
        return {"features": batch.per_row(encoder(batch.image)), "label": batch.label, "concepts": batch.concepts}

    if most is not None and most < len(samples.annotations.label):
        samples = samples.take(np.arange(samples.annotations.first_row.searchsorted(most)))
    weight = None if samples.annotations.weight is None else torch.from_numpy(samples.annotations.weight)
    return EncodedRows(**collect_rows(per_row, open_loader(samples, config, worker), worker.ranks), weight=weight)


def encode_with_folds(encoder: Encoder, samples: Samples, config: RunConfig, worker: Worker) -> EncodedRows:
    """Return the result of `encode_samples` for all `samples`, with each row's fold if there are enough images."""
    rows = encode_samples(encoder, samples, config, worker, None)
    folds = folds_if_possible(samples, config.seed)
    return rows if folds is None else rows._replace(fold=torch.from_numpy(folds[samples.annotations.images]))


def apply_subset(samples: Samples, split: str, config: RunConfig) -> Samples:
    """Return those `samples` of `split` that the config's `subset` keeps. It never applies to test."""
    return samples if split == "test" else samples.subset(config.subset, config.seed)


class StageData:
    """Provides the samples and loaders of one stage.

    In its methods, `as_features` attaches the stored backbone features, and computes them first if necessary.

    Args:
        encoder: The stage's encoder, on the worker's device.
        config: The stage's config.
        dataset: The data.
        store: The folder of stages.
        worker: This rank.
        fold: A fold of the training images to leave out, if any.
    """

    def __init__(
        self,
        encoder: Encoder,
        config: RunConfig,
        dataset: Dataset,
        store: Location,
        worker: Worker,
        fold: Fold | None = None,
    ) -> None:
        self.encoder = encoder
        self.config = config
        self.dataset = dataset
        self.store = store
        self.worker = worker
        self.fold = fold
        self._features: dict[str, Features] = {}

    def feature_stage(self, split: str) -> FeatureStage:
        """Return the stage that stores the backbone's features for `split`."""
        return FeatureStage(self.encoder, self.config, self.dataset, split, self.store, self.worker)

    def samples(self, split: str, as_features: bool) -> Samples:
        """Return the samples of `split` that the config's `subset` keeps."""
        return apply_subset(self.all_samples(split, as_features), split, self.config)

    def all_samples(self, split: str, as_features: bool) -> Samples:
        """Return every sample of `split`, whatever the config's `subset` is."""
        samples = self.dataset.samples(split)
        if as_features:
            if split not in self._features:
                self._features[split] = self.feature_stage(split).features()
            samples = replace(samples, features=self._features[split])
        return samples

    def training_samples(self, as_features: bool) -> Samples:
        """Return the labelled samples that the stage trains on: all but those of its fold."""
        train = self.samples_of_all_folds(as_features)
        return train.take(np.flatnonzero(~self.fold.holds(train, self.config.seed))) if self.fold else train

    def with_unlabelled(self, as_features: bool, or_parent: bool = False) -> Samples:
        """Return the training samples and, if this stage learns concepts, the images that have no label.

        With `or_parent`, those images are also added if the stage takes over the concepts that its parent has learnt.
        """
        train = self.training_samples(as_features)
        method_class = method_type(self.config.method.name)
        if (
            self._unlabelled is None
            or not method_class.needs_concepts
            or (method_class.freezes_parent and not or_parent)
        ):
            return train
        unlabelled = self._unlabelled.all_samples("train", as_features)
        return replace(
            train.followed_by(unlabelled), annotations=train.annotations.with_unlabelled(unlabelled.annotations)
        )

    @cached_property
    def _unlabelled(self) -> "StageData | None":
        """The same provider for the images without a label, or None if the data has none."""
        images = self.dataset.unlabelled
        return None if images is None else StageData(self.encoder, self.config, images, self.store, self.worker)

    def samples_of_all_folds(self, as_features: bool) -> Samples:
        """Return the training samples including the stage's fold, and followed by val under `retrain`.

        The config's `privileged` settings, such as a control that shuffles the columns, are applied.
        """
        train = self.samples("train", as_features)
        if self.config.retrain:
            train = train.followed_by(self.samples("val", as_features))
        return replace(
            train, annotations=apply_privileged_controls(train.annotations, self.dataset.schema, self.config)
        )

    def training_loader(self) -> JobLoader:
        """Return the loader for training, which shuffles and augments."""
        never_varies = self.config.augment == "none" and not self.config.train_sizes
        samples = self.with_unlabelled(as_features=self.encoder.is_frozen and never_varies)
        renderer = None
        if self.config.loader == "ffcv" and samples.features is None:
            renderer = FfcvReader(ensure_beton(self.dataset, self.worker), samples, self.config.crop_fraction)
        return open_loader(samples, self.config, self.worker, training=True, renderer=renderer)

    def unaugmented_training_loader(self, most: int) -> JobLoader:
        """Return a loader over the training samples in order, without augmentation, or over a sample of `most` rows."""
        samples = self.with_unlabelled(self.encoder.is_frozen)
        return open_loader(take_sample(samples, sample_for_both(samples.annotations, most)), self.config, self.worker)

    def validation_loader(self) -> JobLoader | None:
        """Return the loader of the val split, or None if there is none or the stage trains on it."""
        if "val" not in self.dataset.manifest.splits or self.config.retrain:
            return None
        return self.evaluation_loader("val")

    def evaluation_loader(self, split: str) -> JobLoader:
        """Return a loader over `split` in order, without augmentation."""
        return open_loader(self.samples(split, self.encoder.is_frozen), self.config, self.worker)

    def pixel_statistics(self) -> tuple[float, float]:
        """Return the mean and standard deviation of the first training images' pixels, scaled from 0 to 1.

        Each rank computes them by itself.
        """
        train = self.training_samples(as_features=False)
        first = train.take(np.arange(min(len(train), IMAGES_FOR_PIXEL_STATISTICS)))
        sums = torch.zeros(2, dtype=torch.float64)
        options = {"batch_size": 16, "image_size": self.config.image_size, "threads": self.worker.threads}
        view = None if self.config.crop_fraction is None else 1  # the whole image, or its central square
        for batch in JobLoader(first, torch.device("cpu"), None, None, crop_fraction=view, **options):
            pixels = to_unit_range(batch.image).double()
            sums += torch.stack([pixels.mean(), pixels.square().mean()]) * len(batch)
        mean, square = (sums / len(first)).tolist()
        return mean, max(square - mean**2, 1e-8) ** 0.5
