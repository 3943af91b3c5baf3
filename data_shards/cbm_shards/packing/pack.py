"""Turns a `Source` into a data set. The same source and seed give the same bytes."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from cbm_core.errors import UserError
from cbm_core.events import Emit, Progress, ignore
from cbm_core.images.validation import StoredImage
from cbm_core.storage.files import Location, remove_tree, write_json, write_text
from cbm_core.storage.locks import locked
from cbm_core.storage.spreadsheets import as_csv
from cbm_shards.format.manifest import MANIFEST, SPLITS, UNFINISHED_MARK, Manifest
from cbm_shards.format.source import Source
from cbm_shards.hashed_rng import permutation
from cbm_shards.images.image_checks import IMAGES_PER_TASK, BadImages, taken_in
from cbm_shards.packing.shard_writer import FOLDERS, write_split
from cbm_shards.problems import listing

SHARD_BYTES = 128 * 2**20
SHARD_IMAGES = 10_000
SKIPPED = "skipped.csv"


def pack(
    source: Source,
    out: Location,
    max_side: int | None = None,
    seed: int = 0,
    emit: Emit = ignore,
    shard_images: int = SHARD_IMAGES,
) -> Manifest:
    """Shuffle each split, since tables usually come sorted by class, and write it."""
    if max_side is not None and max_side < 1:
        raise UserError(f"--max-side must be at least 1, not {max_side}.")
    rows = source.rows.assign(source_row=np.arange(len(source.rows)))
    by_split = {split: _shuffled(part, seed) for split in SPLITS if len(part := rows[rows["split"] == split])}
    all_names = [name for names, _ in by_split.values() for name in names]
    images_per_shard = max(1, min(shard_images, SHARD_BYTES * len(all_names) // max(1, source.total_bytes)))
    intake = _Intake(source, max_side, emit)

    with claim(out), closing(intake.images(all_names)) as images:
        splits = {}
        for split, (names, table) in by_split.items():
            own = (next(images) for _ in names)
            splits[split] = write_split(out, split, names, table, own, math.ceil(len(names) / images_per_shard))
        if source.skipped:
            write_text(out / SKIPPED, as_csv([{"image": n, "reason": why} for n, why in source.skipped.items()]))
        manifest = Manifest(bit_depth=16 if intake.has_16_bits else 8, splits=splits, columns=source.schema)
        write_json(out / MANIFEST, manifest.model_dump(mode="json"))
    return manifest


def check_destination(out: Location) -> None:
    if (out / MANIFEST).exists():
        raise UserError(f"{out} already holds a data set. Remove it, or choose another --out.")
    if out.exists() and not (out / UNFINISHED_MARK).exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is not an empty folder. Choose another --out.")


@contextmanager
def claim(out: Location) -> Iterator[None]:
    """The mark says that what lies in `out` is our unfinished work, and its lock that we are still at it."""
    check_destination(out)
    mark = out / UNFINISHED_MARK
    with locked(mark, refusal=f"Another process is packing {out}."):
        try:
            _clear(out)
            yield
        except BaseException:
            _clear(out)
            raise
        finally:
            if isinstance(mark, Path):  # a lease removes itself
                mark.unlink()


def _clear(out: Location) -> None:
    for name in (MANIFEST, SKIPPED):
        (out / name).unlink(missing_ok=True)
    for folder in FOLDERS:
        remove_tree(out / folder)


def _shuffled(rows: pd.DataFrame, seed: int) -> tuple[list[str], pa.Table]:
    """The split's image names in their stored order, and its rows sorted to match."""
    images = rows["image"].cat.remove_unused_categories()
    by_name = sorted(images.cat.categories)
    names = [by_name[position] for position in permutation(len(by_name), "pack", seed)]
    sample = images.cat.reorder_categories(names).cat.codes.astype(np.int32)
    ordered = rows.drop(columns=["image", "split"]).assign(sample=sample).sort_values("sample", kind="stable")
    return names, pa.Table.from_pandas(ordered, preserve_index=False).replace_schema_metadata()


class _Intake:
    def __init__(self, source: Source, max_side: int | None, emit: Emit) -> None:
        self.source, self.max_side, self.emit = source, max_side, emit
        self.has_16_bits = False

    def images(self, names: list[str]) -> Generator[StoredImage, None, None]:
        """After an unusable image nothing more is yielded, but the rest are checked, to name them all."""
        faults: list[str] = []
        for done, (name, result) in enumerate(taken_in(names, self.source.read_image, self.max_side), start=1):
            if done % IMAGES_PER_TASK == 0 or done == len(names):
                self.emit(Progress("packing", done, len(names)))
            if isinstance(result, str):
                faults.append(f"{name}: {result}")
            elif not faults:
                self.has_16_bits |= result.bit_depth == 16
                yield result
        if faults:
            raise BadImages(listing(f"{len(faults):,} of {len(names):,} images cannot be read", sorted(faults)))
