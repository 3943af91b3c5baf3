"""Stored features: their values, their writing in the background, and resuming. tests/integration has the buckets."""

import threading
from functools import partial

import numpy as np
import pytest
import torch

import toy
from cbm_core.errors import CbmError
from cbm_core.ranks import Ranks, Worker
from cbm_core.storage import feature_files, feature_writer
from cbm_core.storage.feature_files import list_parts, select_rows
from cbm_core.storage.feature_writer import FeatureWriter
from cbm_distributed.worker import features
from cbm_distributed.worker.stage_plan import PlannedFeatures, in_build_order, plan_stages
from cbm_distributed.worker.stage_runner import StageRunner
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset
from local_ranks import Crash, CrashAt, on_ranks
from stored_features import frozen_encoder, store_in_small_blocks


def test_a_crashed_pass_goes_on_with_other_workers_and_computes_no_image_twice(colours, tmp_path):
    with pytest.raises(Crash):
        store_in_small_blocks(colours, tmp_path, Worker(Ranks(), 1, CrashAt("train features", 65)))
    results = on_ranks(2, partial(store_in_small_blocks, colours, tmp_path))
    assert [computed for _, computed in results] == [64, 22]  # of 150, after the first 64
    with torch.no_grad():
        (batch,) = Loader(colours, batch_size=150, image_size=16, shuffle=False)
        wanted = frozen_encoder()[0].eval().backbone_output(batch.image)
    for stored, _ in results:
        np.testing.assert_allclose(stored, wanted, atol=1e-5)
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["features.npy", "stage.json"]


def test_shares_of_a_sweep_compute_every_block_between_them(colours, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "BLOCK_SIZE", 32)
    config = toy.config("baseline", {**toy.FROZEN, "augment": "none"})
    (planned,) = [stage for stage in in_build_order(plan_stages(config)) if isinstance(stage, PlannedFeatures)]
    runner = StageRunner(Dataset(colours), tmp_path, Worker(Ranks(), 1))
    for number in range(3):
        runner.store_features(planned, ["train", "val"], (number, 3))
    parts = [list_parts(folder) for folder in sorted(tmp_path.glob("features-*/unfinished"))]
    assert parts == [[range(96), range(96, 150)], [range(32), range(32, 120)]]


def test_the_caller_goes_on_while_parts_are_written_but_only_so_far(tmp_path, monkeypatch):
    may_write = threading.Event()
    save = feature_writer.save_snapshot
    monkeypatch.setattr(feature_writer, "PART_BYTES", 1)
    monkeypatch.setattr(feature_writer, "save_snapshot", lambda *arguments: may_write.wait(20) and save(*arguments))
    with FeatureWriter(tmp_path, None, None) as writer:
        for start in range(16):
            writer.add(start, torch.ones(1, 4))
        one_more = threading.Thread(target=writer.add, args=(16, torch.ones(1, 4)))
        one_more.start()
        one_more.join(0.2)
        assert one_more.is_alive()
        assert not list_parts(tmp_path)
        may_write.set()
        one_more.join()
    assert list_parts(tmp_path) == [range(start, start + 1) for start in range(17)]


def test_features_that_overflow_are_an_error_and_are_not_stored(tmp_path):
    with pytest.raises(CbmError, match="too large"), FeatureWriter(tmp_path, None, "too large") as writer:
        writer.add(0, torch.tensor([[1.0, torch.inf]]))
    assert not list_parts(tmp_path)


def test_parts_of_two_commands_that_overlap_count_once(tmp_path):
    for start, stop in [(0, 4), (2, 8), (4, 6)]:
        with FeatureWriter(tmp_path, None, None) as writer:
            writer.add(start, torch.ones(stop - start, 1))
    assert list_parts(tmp_path) == [range(4), range(4, 6)]


def test_many_rows_are_selected_through_a_file(monkeypatch):
    monkeypatch.setattr(feature_files, "BLOCK_BYTES", 16)
    selected = select_rows(np.arange(20, dtype=np.float32).reshape(10, 2), np.array([0, 3, 4, 8, 9]))
    assert isinstance(selected, np.memmap)
    assert selected.tolist() == [[0, 1], [6, 7], [8, 9], [16, 17], [18, 19]]
