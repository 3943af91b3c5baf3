"""Writes a `Source` as a data set. The same source and seed always give the same bytes."""

import math
from collections import Counter
from collections.abc import Generator
from contextlib import closing

import numpy as np
import pandas as pd
import pyarrow as pa

from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice, Progress, ignore_event
from cbm_core.images.validation import DecodedFile, StoredImage, store_image
from cbm_core.storage.files import Location, write_text
from cbm_core.storage.spreadsheets import as_csv
from cbm_shards.format.image_identity import signature
from cbm_shards.format.manifest import SPLITS, UNLABELLED, Manifest
from cbm_shards.format.source import Source
from cbm_shards.hashed_rng import Indices, permutation
from cbm_shards.images.image_checks import IMAGES_PER_TASK, BadImages, map_images
from cbm_shards.packing.destination import SKIPPED, lock_destination
from cbm_shards.packing.shard_writer import write_split
from cbm_shards.problems import bullet_list

SHARD_BYTES = 128 * 2**20
SHARD_IMAGES = 10_000
MIXED_BACKGROUNDS = "Those on black are white drawings. If they are all of one class, the background reveals it."
MIXED_FOURTH_BANDS = "If the fourth band of those on white is a measurement too, save them with three bands."


def pack(
    source: Source,
    out: Location,
    max_side: int | None = None,
    seed: int = 0,
    emit: Emit = ignore_event,
    shard_images: int = SHARD_IMAGES,
) -> Manifest:
    """Write a data set. Each split is shuffled, since tables usually come sorted by class.

    Args:
        source: The images and their annotations.
        out: A new or empty folder. If packing fails, what was written is removed.
        max_side: Shrink larger images until their longer side has this many pixels.
        seed: The seed for shuffling.
        emit: Receives the progress, and a notice of images whose pixels had to be changed.
        shard_images: The most images in a shard. A shard of large images has fewer, to stay near 128 MB.

    Returns:
        The new data set's manifest.

    Raises:
        BadImages: If any image cannot be read. It names them.
    """
    if max_side is not None and max_side < 1:
        raise UserError(f"--max-side must be at least 1, not {max_side}.")
    rows = source.rows.assign(source_row=np.arange(len(source.rows)))
    parts = {split: rows[rows["split"] == split] for split in (*SPLITS, UNLABELLED)}
    by_split = {split: _shuffle_split(part, seed) for split, part in parts.items() if len(part)}
    all_names = [name for names, _ in by_split.values() for name in names]
    images_per_shard = max(1, min(shard_images, SHARD_BYTES * len(all_names) // max(1, source.total_bytes)))
    groups = _group_numbers(source, all_names)
    converter = _ImageConverter(source, max_side, emit)

    with lock_destination(out), closing(converter.images(all_names)) as images:
        splits = {}
        start = 0
        for split, (names, table) in by_split.items():
            stored = (next(images) for _ in names)
            shard_count = math.ceil(len(names) / images_per_shard)
            splits[split] = write_split(
                out, split, names, groups[start : start + len(names)], table, stored, shard_count
            )
            start += len(names)
        if source.skipped:
            skipped = [{"image": name, "reason": reason} for name, reason in source.skipped.items()]
            write_text(out / SKIPPED, as_csv(skipped))
        unlabelled = splits.pop(UNLABELLED, None)
        manifest = Manifest(
            unlabelled=unlabelled,
            bit_depth=16 if converter.has_16_bits else 8,
            splits=splits,
            columns=source.schema,
            changed_images=converter.changes.total(),
        )
        manifest.write(out)
    if converter.changes:
        emit(_notice_of_changes(converter.changes))
    return manifest


def _notice_of_changes(changes: Counter[str]) -> Notice:
    """Return a notice that counts the images converted to RGB in each way. It is a warning if the ways conflict."""
    counts = ", ".join(f"{count:,} {how}" for how, count in sorted(changes.items()))
    doubts = {"put on black": MIXED_BACKGROUNDS, "without their fourth band": MIXED_FOURTH_BANDS}
    found = [text for change, text in doubts.items() if changes[change] and changes["put on white"]]
    text = f"Images with transparency, more bands or special TIFF tags are stored as RGB: {counts}."
    return Notice(" ".join([text, *found]), warning=bool(found))


def _group_numbers(source: Source, names: list[str]) -> Indices:
    """Return a number for each image's group. They follow the shuffled order of `names`, and reveal no patient's id."""
    if source.groups is None:
        return np.arange(len(names))
    images = source.rows["image"].drop_duplicates()
    groups = pd.Series(pd.factorize(source.groups[images.index])[0], images.to_numpy())
    return np.asarray(pd.factorize(groups[names])[0], np.int64)


def _shuffle_split(rows: pd.DataFrame, seed: int) -> tuple[list[str], pa.Table]:
    """Return a split's image names in their stored order, and its rows sorted to match, with a column `sample`."""
    images = rows["image"].cat.remove_unused_categories()
    by_name = sorted(images.cat.categories)
    names = [by_name[position] for position in permutation(len(by_name), "pack", seed)]
    sample = images.cat.reorder_categories(names).cat.codes.astype(np.int32)
    ordered = rows.drop(columns=["image", "split"]).assign(sample=sample).sort_values("sample", kind="stable")
    return names, pa.Table.from_pandas(ordered, preserve_index=False).replace_schema_metadata()


class _ImageConverter:
    """Checks a source's images and converts them for storage, and counts the changes that this makes."""

    def __init__(self, source: Source, max_side: int | None, emit: Emit) -> None:
        self.source = source
        self.max_side = max_side
        self.emit = emit
        self.has_16_bits = False
        self.changes = Counter[str]()

    def _convert(self, file: DecodedFile) -> tuple[StoredImage, bytes]:
        """Return the image as it will be stored, and the signature by which it is recognised in other data sets."""
        return store_image(file, self.max_side), signature(file)

    def images(self, names: list[str]) -> Generator[tuple[StoredImage, bytes], None, None]:
        """Yield each named image as it will be stored, with its signature.

        After an unreadable image nothing more is yielded. The rest are still checked, so that the error names them all.
        """
        faults: list[str] = []
        for done, (name, result) in enumerate(map_images(self._convert, names, self.source.read_image), start=1):
            if done % IMAGES_PER_TASK == 0 or done == len(names):
                self.emit(Progress("packing", done, len(names)))
            if isinstance(result, str):
                faults.append(f"{name}: {result}")
            elif not faults:
                image, _ = result
                self.has_16_bits |= image.bit_depth == 16
                if image.change:
                    self.changes[image.change] += 1
                yield result
        if faults:
            raise BadImages(bullet_list(f"{len(faults):,} of {len(names):,} images cannot be read", sorted(faults)))
