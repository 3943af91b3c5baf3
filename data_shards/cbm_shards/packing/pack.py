"""Writes a `Source` as a data set. The same source and seed always give the same bytes."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, pairwise, starmap

import numpy as np
import pandas as pd
import pyarrow as pa

from cbm_core.errors import UserError
from cbm_core.events import Notice
from cbm_core.storage.files import Location, sorted_glob, write_text
from cbm_core.storage.object_store import map_requests
from cbm_core.storage.spreadsheets import as_csv
from cbm_shards.format.manifest import SPLITS, UNLABELLED, ClickedImage, Manifest, Split, StoredFile
from cbm_shards.format.source import Source
from cbm_shards.hashed_rng import Indices, permutation
from cbm_shards.images.image_checks import BadImages
from cbm_shards.packing.destination import SKIPPED
from cbm_shards.packing.shard_writer import BIT_DEPTH, CHANGE, ShardWriter, finish_split, is_whole_shard, write_parquet
from cbm_shards.packing.vector_shards import write_vector_shard
from cbm_shards.packing.work import FAULT, PackingTask, PackingWork, reader_for
from cbm_shards.problems import bullet_list

SHARD_KEY = "shard-"  # how the key of a shard's task begins
SHARD_BYTES = 128 * 2**20
SHARD_IMAGES = 10_000
MIXED_BACKGROUNDS = "Those on black are white drawings. If they are all of one class, the background reveals it."
MIXED_FOURTH_BANDS = "If the fourth band of those on white is a measurement too, save them with three bands."


def pack(
    source: Source,
    out: Location,
    max_side: int | None = None,
    seed: int = 0,
    shard_images: int = SHARD_IMAGES,
    work: PackingWork | None = None,
) -> Manifest:
    """Write a data set. Each split is shuffled, since tables usually come sorted by class.

    Args:
        source: The images and their annotations.
        out: A new or empty folder. If packing fails, what a resume cannot use is removed.
        max_side: Shrink larger images until their longer side has this many pixels.
        seed: The seed for shuffling.
        shard_images: The most images in a shard. A shard of large images has fewer, to stay near 128 MB.
        work: The workers, and where the progress goes. By default this process works alone, and shows nothing.

    Returns:
        The new data set's manifest.

    Raises:
        BadImages: If any image cannot be read. It names them.
    """
    if max_side is not None and max_side < 1:
        raise UserError(f"--max-side must be at least 1, not {max_side}.")
    rows = source.rows.assign(source_row=np.arange(len(source.rows)))
    if source.schema.label.findings:
        rows = rows.drop(columns="label")
    parts = {split: rows[rows["split"] == split] for split in (*SPLITS, UNLABELLED)}
    by_split = {split: _shuffle_split(part, seed) for split, part in parts.items() if len(part)}
    all_names = [name for names, _ in by_split.values() for name in names]
    images_per_shard = max(1, min(shard_images, SHARD_BYTES * len(all_names) // max(1, source.total_bytes)))
    groups = _group_numbers(source, all_names)
    del rows, parts

    with nullcontext(work) if work else PackingWork(out) as work:
        work.prepare_for(source.read_image, len(all_names), source.total_bytes)
        work.lock()
        annotations = {
            split: write_parquet(out, f"annotations/{split}.parquet", table) for split, (_, table) in by_split.items()
        }
        if source.vectors:
            of_splits = {
                split: [write_vector_shard(out, split, names, source.vectors)] for split, (names, _) in by_split.items()
            }
        else:
            writers = [
                ShardWriter(out, split, number, span, names[span.start : span.stop], source.read_image, max_side)
                for split, (names, _) in by_split.items()
                for number, span in enumerate(_divide_evenly(len(names), images_per_shard))
            ]
            of_splits = {split: [] for split in by_split}
            written = _write_shards(
                writers, {split: table for split, (_, table) in by_split.items()}, annotations, work
            )
            for writer, result in zip(writers, written, strict=True):
                of_splits[writer.split].append(result)
        results = [result for of_split in of_splits.values() for result in of_split]
        splits = {}
        start = 0
        for split, (names, table) in by_split.items():
            shards, index = finish_split(out, split, names, groups[start : start + len(names)], of_splits[split])
            splits[split] = Split(
                images=len(names), rows=len(table), shards=shards, index=index, annotations=annotations[split]
            )
            start += len(names)
        if source.skipped:
            skipped = [{"image": name, "reason": reason} for name, reason in source.skipped.items()]
            write_text(out / SKIPPED, as_csv(skipped))
        changes = Counter(change for result in results for change in result[CHANGE].to_pylist() if change)
        unlabelled = splits.pop(UNLABELLED, None)
        manifest = Manifest(
            unlabelled=unlabelled,
            bit_depth=max(result[BIT_DEPTH].to_numpy().max().item() for result in results),
            splits=splits,
            columns=source.schema,
            changed_images=changes.total(),
            clicked=tuple(
                ClickedImage(sample=sample, clicks=source.clicks[name])
                for sample, name in enumerate(by_split["train"][0] if source.clicks else ())
                if name in source.clicks
            ),
        )
        manifest.write(out)
    if changes:
        work.emit(_notice_of_changes(changes))
    return manifest


def _divide_evenly(images: int, most_per_shard: int) -> Iterator[range]:
    """Yield the positions of each shard's images."""
    count = math.ceil(images / most_per_shard)
    borders = accumulate((len(range(number, images, count)) for number in range(count)), initial=0)
    return starmap(range, pairwise(borders))


def _write_shards(
    writers: list[ShardWriter], rows: Mapping[str, pa.Table], annotations: Mapping[str, StoredFile], work: PackingWork
) -> list[pa.Table]:
    """Run the `writers`, except those whose shards an earlier command has written, and return their results.

    `rows` has each split's annotations, and `annotations` their files. Raises BadImages if any image cannot be read.
    """
    keys = []
    for writer in writers:
        inputs = [writer.file_name, writer.samples.start, writer.max_side, annotations[writer.split].sha256]
        keys.append(SHARD_KEY + work.key(inputs, writer.names, writer.read))
    _remove_stale_shards(writers, keys, work)
    sample_of_row = {split: table["sample"].to_numpy() for split, table in rows.items()}

    def task(writer: ShardWriter, key: str) -> PackingTask:
        first, last = np.searchsorted(sample_of_row[writer.split], [writer.samples.start, writer.samples.stop])
        of_shard = rows[writer.split].take(np.arange(first, last))  # a slice would be pickled with all other rows
        writer = writer._replace(read=reader_for(writer.names, writer.read))
        return PackingTask(partial(writer.write, of_shard), len(writer.names), key)

    total = sum(len(writer.names) for writer in writers)
    results = dict(work.run("packing", map(task, writers, keys), total))
    failed = [result for result in results.values() if FAULT in result.column_names]
    if faults := [fault for result in failed for fault in result[FAULT].to_pylist()]:
        raise BadImages(bullet_list(f"{len(faults):,} of {total:,} images cannot be read", sorted(faults)))
    return [results[position] for position in range(len(writers))]


def _remove_stale_shards(writers: list[ShardWriter], keys: list[str], work: PackingWork) -> None:
    """Delete the shards and results that an earlier command wrote for other input, or that are missing or cut short.

    The results go first. Otherwise a crash could leave one that describes a shard that has since been replaced.
    """
    found = set(sorted_glob(writers[0].folder / "shards", "*.tar"))
    paths = {key: writer.folder / writer.file_name for key, writer in zip(keys, writers, strict=True)}
    stored = work.stored_keys
    candidates = [key for key, path in paths.items() if key in stored and path in found]
    are_whole = map_requests(lambda key: is_whole_shard(paths[key], work.stored_result(key)), candidates)
    reused = {key: paths[key] for key, is_whole in zip(candidates, are_whole, strict=True) if is_whole}
    work.forget(key for key in stored if key.startswith(SHARD_KEY) and key not in reused)
    map_requests(lambda path: path.unlink(), found.difference(reused.values()))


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
