"""Packs the toy table in tasks and shards of ten images, as a large input would be packed."""

import os
from itertools import count
from unittest.mock import patch

import toy
from cbm_distributed.worker.team import RankTeam
from cbm_shards.importers.table import TableOptions, import_table
from cbm_shards.packing import work
from cbm_shards.packing.input_images import ImagesInFolder
from cbm_shards.packing.pack import pack


def in_small_tasks():
    return patch.object(work, "TASK_IMAGES", 10)


def files_of(folder):
    """Return the content of every file below `folder`, by its path there."""
    files = filter(lambda path: path.is_file(), folder.glob("**/*"))
    return {str(path).removeprefix(f"{folder}/"): path.read_bytes() for path in files}


def pack_toy(table, out, team=None, **options):
    with in_small_tasks(), work.PackingWork(out, threads=1, team=team) as packing:
        source = import_table(table, TableOptions("image", "label", **toy.ROLES, work=packing))
        pack(source, out, shard_images=10, work=packing, **options)


def pack_on_ranks(table, out, worker):
    """Pack with all ranks, and return how many images this one has read."""
    team = RankTeam(worker.ranks)
    with patch.object(ImagesInFolder, "__call__", autospec=True, side_effect=ImagesInFolder.__call__) as read:
        if worker.ranks.is_leader:
            pack_toy(table, out, team)
            team.dismiss()
        else:
            team.follow()
    return len(read.call_args_list)


def die_after_reading(table, out, images):
    read = ImagesInFolder.__call__
    numbers = count()
    ImagesInFolder.__call__ = lambda *arguments: read(*arguments) if next(numbers) < images else os._exit(9)
    pack_toy(table, out)
