"""Checks of what one node can read and write: its cache, the data and the run's place."""

import os
import tempfile
from pathlib import Path

import numpy as np

from cbm_core.storage.files import Location, remove_tree, write_text
from cbm_core.storage.locks import check_lock_is_seen, check_locks
from cbm_core.storage.object_path import ObjectPath
from cbm_distributed.launch.shared_storage import check_marks
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.cluster.doctor_findings import Verdict
from cbm_jobs.runs.run_records import earlier_record
from cbm_shards.format.cache_space import cache_home, free_bytes
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.shard_cache import ShardCache

MARK = "driver"
IMAGES_TO_READ = 16


def cache(data: Location | None) -> Verdict:
    cache_home().mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=cache_home()).close()
    shards = ShardCache()
    room = max(0, free_bytes()) + sum(path.stat().st_size for path in shards.folder.glob("*.tar"))
    fetched = Dataset(data).split("train").shards if isinstance(data, ObjectPath) else ()
    needed = min(shards.most_bytes, sum(shard.bytes for shard in fetched))
    detail = f"{cache_home()} has room for {room / 1e9:,.1f} GB."
    if room < needed:
        remedy = "Set CBM_CACHE_DIR to a larger disk, or enlarge the node's. Uncached images are fetched one by one."
        return Verdict("warning", f"{detail} The shards would use {needed / 1e9:,.2f} GB.", remedy)
    return Verdict("ok", detail)


def reading(data: Location) -> Verdict:
    dataset = Dataset(data)
    dataset.verify(checksums=False)
    for samples in map(dataset.samples, dataset.manifest.splits):
        for sample in np.linspace(0, len(samples) - 1, IMAGES_TO_READ, dtype=int):
            samples.content(sample)
    detail = f"The sizes of {data}'s files are right, and a sample of each split can be read."
    return Verdict("ok", f"{detail} `cbm inspect --verify` checks all.")


def writing(folder: Location, is_marked: bool) -> Verdict:
    """`folder` is a scratch folder in the run's place. If it `is_marked`, the driver holds a locked file in it."""
    earlier_record(RunFolder(folder.parent))  # which refuses what `cbm train` would
    if is_marked and isinstance(folder, Path):
        check_marks([folder / MARK], shown=folder.parent)
        check_locks(folder.parent)
        check_lock_is_seen(folder / MARK)
    else:
        check_locks(folder.parent)
    scratch, text = folder / f"node-{os.urandom(4).hex()}", os.urandom(8).hex()
    try:
        write_text(scratch / "file", text)
        if (scratch / "file").read_text("utf-8") != text or [path.name for path in scratch.glob("f*")] != ["file"]:
            return Verdict("failed", f"{folder.parent} does not show a file just written.", "Use another store.")
    finally:
        remove_tree(scratch)
    return Verdict("ok", f"Writing, reading, listing and locking work in {folder.parent}.")
