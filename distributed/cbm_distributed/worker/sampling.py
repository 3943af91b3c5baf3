"""Draws the sample of a large split on which a head is fitted, or a figure is measured."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from cbm_core.models.row_blocks import stratified_sample
from cbm_shards.format.annotations import Annotations
from cbm_shards.format.concept_coverage import has_concepts
from cbm_shards.format.samples import Samples
from cbm_shards.hashed_rng import Indices


def sample_for_label(rows: Annotations, most: int) -> Indices:
    """Return labelled images with about `most` rows, stratified by class, as positions. A small split stays whole."""
    return _sample_among(rows, np.add.reduceat(rows.weights, rows.first_row[:-1]) > 0, most)


def sample_for_concepts(rows: Annotations, most: int) -> Indices:
    """Return the positions of images with concepts, with about `most` rows, stratified by class.

    If few of those have a value for some concept, images that have one are added: up to `most` / concepts for each.
    """
    images = _sample_among(rows, has_concepts(rows), most)
    if len(rows.label) <= most:
        return images
    fewest = max(1, most // rows.concepts.shape[1])
    is_rare = (~np.isnan(rows.take(images).concepts)).sum(0) < fewest
    more = [np.flatnonzero(~np.isnan(rows.concepts[:, concept]))[:fewest] for concept in np.flatnonzero(is_rare)]
    return np.union1d(images, rows.images[np.concatenate(more)]) if more else images


def sample_for_both(rows: Annotations, most: int) -> Indices:
    """Return the images of both samples. These are the same if every image has a label and concepts."""
    for_label = sample_for_label(rows, most)
    return np.union1d(for_label, sample_for_concepts(rows, most)) if rows.concepts.shape[1] else for_label


def take_sample(samples: Samples, images: Indices) -> Samples:
    """Return the `images` of `samples`, with weights whose mean is 1 again."""
    if len(images) == len(samples):
        return samples
    taken = samples.take(images)
    weight = taken.annotations.weight
    if weight is None or not weight.any():
        return taken
    return replace(taken, annotations=replace(taken.annotations, weight=weight / weight.mean()))


def _sample_among(rows: Annotations, is_usable: NDArray[np.bool_], most: int) -> Indices:
    """Return every image if there are at most `most` rows, and otherwise a stratified sample of the usable ones."""
    if len(rows.label) <= most:
        return np.arange(len(is_usable))
    usable = np.flatnonzero(is_usable)
    count = max(1, most * len(usable) // max(1, int(np.diff(rows.first_row)[usable].sum())))
    chosen: Indices = stratified_sample(torch.from_numpy(rows.strata[rows.first_row[usable]]), count).numpy()
    return usable[chosen]
