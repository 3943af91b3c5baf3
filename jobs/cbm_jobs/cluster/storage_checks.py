"""Checks of what one node can read and write: its cache, the data and the run's place."""

import os
import tempfile
from pathlib import Path

import numpy as np

from cbm_core.storage.files import Location, remove_tree, write_text
from cbm_core.storage.locks import check_lock_is_visible, check_locks_work
from cbm_core.storage.object_path import ObjectPath
from cbm_distributed.launch.shared_storage import check_markers
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.cluster.doctor_findings import CheckResult
from cbm_jobs.runs.run_records import earlier_record
from cbm_shards.format.cache_space import cache_home, free_bytes
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.shard_cache import ShardCache

MARK = "driver"  # the name of the marker file that the driver locks in the scratch folder
IMAGES_TO_READ = 16


def check_cache(data: Location | None) -> CheckResult:
    """Check that the node's cache can be written, and has room for the shards of `data` if that is in a bucket."""
    cache_home().mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=cache_home()).close()
    shards = ShardCache()
    room = max(0, free_bytes()) + sum(path.stat().st_size for path in shards.folder.glob("*.tar"))
    fetched = Dataset(data).split("train").shards if isinstance(data, ObjectPath) else ()
    needed = min(shards.most_bytes, sum(shard.bytes for shard in fetched))
    detail = f"{cache_home()} has room for {room / 1e9:,.1f} GB."
    if room < needed:
        remedy = "Set CBM_CACHE_DIR to a larger disk, or enlarge the node's. Uncached images are fetched one by one."
        return CheckResult("warning", f"{detail} The shards would use {needed / 1e9:,.2f} GB.", remedy)
    return CheckResult("ok", detail)


def check_reading(data: Location) -> CheckResult:
    """Check that the files of the packed `data` have the right sizes, and read some images of each split."""
    dataset = Dataset(data)
    dataset.verify(checksums=False)
    for samples in map(dataset.samples, dataset.manifest.splits):
        for sample in np.linspace(0, len(samples) - 1, IMAGES_TO_READ, dtype=int):
            samples.content(sample)
    detail = f"The sizes of {data}'s files are right, and a sample of each split can be read."
    return CheckResult("ok", f"{detail} `cbm inspect --verify` checks all.")


def check_writing(folder: Location, is_marked: bool) -> CheckResult:
    """Check that this node can write, read, list and lock files in the place for a run.

    `folder` is a scratch folder in that place. If it `is_marked`, the driver holds a locked file there, which this node
    must see.
    """
    earlier_record(RunFolder(folder.parent))  # which refuses what `cbm train` would
    if is_marked and isinstance(folder, Path):
        check_markers([folder / MARK], shown=folder.parent)
        check_locks_work(folder.parent)
        check_lock_is_visible(folder / MARK)
    else:
        check_locks_work(folder.parent)
    scratch = folder / f"node-{os.urandom(4).hex()}"
    text = os.urandom(8).hex()
    try:
        write_text(scratch / "file", text)
        if (scratch / "file").read_text("utf-8") != text or [path.name for path in scratch.glob("f*")] != ["file"]:
            return CheckResult("failed", f"{folder.parent} does not show a file just written.", "Use another store.")
    finally:
        remove_tree(scratch)
    return CheckResult("ok", f"Writing, reading, listing and locking work in {folder.parent}.")
