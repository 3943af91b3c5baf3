"""Checkpoints that are written on a background thread."""

import threading

import pytest
import torch

import toy
from cbm_core.events import Point, Progress, ignore_event
from cbm_core.storage.tensor_files import are_finite
from cbm_core.training.checkpoint_writer import CheckpointWriter
from cbm_core.training.checkpoints import Checkpoint, Checkpoints, Cursor
from local_ranks import Crash, CrashAt


class BlockedCheckpoints(Checkpoints):
    """Checkpoints whose writes wait until the test allows them."""

    def __init__(self, folder):
        super().__init__(folder)
        self.may_write = threading.Event()

    def save(self, checkpoint):
        assert self.may_write.wait(60)
        super().save(checkpoint)


def test_the_file_holds_the_state_of_its_step_whatever_changes_during_the_write(tmp_path):
    writer = CheckpointWriter(BlockedCheckpoints(tmp_path))
    cursor = Cursor(step=3)
    weight = torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    mean = torch.ones(2)
    momentum = torch.full((2,), 5.0)
    writer.start(Checkpoint(cursor, {"w": weight, "mean": mean}, {"w/m": momentum}, {}), torch.zeros(()), ["mean"])
    mean += 1
    writer.wait_for_snapshot()
    weight += 1
    momentum += 1
    cursor.step += 1
    cursor.history.append(Point(4, 0, {}))
    assert writer.is_busy()
    writer.checkpoints.may_write.set()
    writer.wait()
    saved = writer.checkpoints.newest(ignore_event)
    assert saved.cursor == Cursor(step=3)
    assert saved.model["w"].flatten().tolist() == list(range(24))
    assert saved.model["mean"].tolist() == [1, 1]
    assert saved.optimizer["w/m"].tolist() == [5, 5]


@pytest.mark.parametrize(("value", "flag"), [(torch.nan, 0), (-torch.inf, 0), (1.0, 1)])
def test_nothing_is_written_after_divergence(tmp_path, value, flag):
    writer = CheckpointWriter(Checkpoints(tmp_path))
    writer.start(Checkpoint(Cursor(), {"w": torch.tensor([0, value])}, {}, {}), torch.tensor(flag), [])
    writer.wait()
    assert not list(tmp_path.iterdir())


def test_infinities_do_not_cancel():
    assert not are_finite({"a": torch.ones(3), "b": torch.tensor([torch.inf, -torch.inf])})
    assert are_finite({"a": torch.full((1000,), 6e4, dtype=torch.float16), "count": torch.tensor(7)})


def test_a_run_resumes_exactly_from_a_checkpoint_written_while_it_went_on(data, tmp_path):
    config = toy.config(
        "tram", {**toy.RANDOM_VIEWS, **toy.CHOOSING_ON_VAL, "checkpoint_seconds": 1e-9, "batch_size": 4, "epochs": 2}
    )
    toy.train_here(config, data, tmp_path / "whole")
    with pytest.raises(Crash):
        toy.train_here(config, data, tmp_path / "broken", CrashAt("tram", 20))
    events = []
    toy.train_here(config, data, tmp_path / "broken", events.append)
    assert next(event.done for event in events if isinstance(event, Progress)) > 1
    torch.testing.assert_close(toy.weights(tmp_path / "broken"), toy.weights(tmp_path / "whole"), atol=0, rtol=0)


def test_a_failed_write_stops_the_run(data, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(Checkpoints, "save", full_disk)
    with pytest.raises(OSError, match="No space left"):
        toy.train_here(toy.config(settings={"checkpoint_seconds": 60, "epochs": 1}), data, tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
