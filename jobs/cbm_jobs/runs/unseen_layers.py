"""A layer that leaves out the val and test images that a model has trained on, so that it is not scored on them."""

import numpy as np
from numpy.typing import NDArray

from cbm_core.storage.files import Location, json_digest
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.image_identity import Signatures, match_known_images
from cbm_shards.format.manifest import MANIFEST
from cbm_shards.packing.layers import layer_manifest, path_from_layer, split_for_layer
from cbm_shards.packing.shard_writer import write_parquet

SeenBySplit = dict[str, NDArray[np.bool_]]


def find_seen(dataset: Dataset, trained_on: Signatures) -> SeenBySplit:
    """Return a mask of the images that are among `trained_on`, for val and for test of `dataset`.

    A split that has none of them is not listed.
    """
    splits = [name for name in ("val", "test") if name in dataset.manifest.splits] if len(trained_on) else []
    seen = {name: match_known_images(dataset.signatures(name), trained_on) for name in splits}
    return {name: is_seen for name, is_seen in seen.items() if is_seen.any()}


def without_seen(base: Dataset, seen: SeenBySplit, parent: Location) -> Dataset:
    """Return a layer over a data set that leaves out some images. A split that loses all its images is left out.

    The same arguments give the same files, so several processes may write the layer at once.

    Args:
        base: The data set.
        seen: For each split, a mask of the images to leave out.
        parent: The folder in which the layer's folder is made.
    """
    positions = {name: np.flatnonzero(is_seen).tolist() for name, is_seen in seen.items()}
    out = parent / f"unseen-{json_digest([base.manifest.fingerprint, path_from_layer(base.folder, parent), positions])}"
    if (out / MANIFEST).is_file():
        return Dataset(out)
    splits = {}
    for name, split in base.manifest.splits.items():
        if name not in seen:
            splits[name] = split_for_layer(out, base, split)
        elif not seen[name].all():
            rows = base.rows(name).filter(~seen[name][base.samples(name).annotations.images])
            count = int(seen[name].sum())
            changes = {"images": split.images - count, "dropped": split.dropped + count, "rows": len(rows)}
            annotations = write_parquet(out, f"annotations/{name}.parquet", rows)
            splits[name] = split_for_layer(out, base, split).model_copy(update={**changes, "annotations": annotations})
    layer_manifest(out, base, splits=splits, part_of=base.manifest.fingerprint).write(out)
    return Dataset(out)
