"""Training in fp16, which a CPU computes as a GPU does, only more slowly."""

from functools import partial

import pytest
import torch

import cbm_core
import toy
from cbm_core import Diverged
from cbm_core.errors import CbmError
from cbm_core.ranks import Ranks
from cbm_core.saved.model import create_method, move_to_device
from cbm_core.training.stepper import LossScale, Stepper
from cbm_distributed.worker.training import train_run
from cbm_shards.format.dataset import Dataset
from local_ranks import Crash, CrashAt, on_ranks

FP16 = {"precision": "fp16", "optimizer.name": "sgd", "optimizer.lr": 0.02, "backbone.norm": "group", "epochs": 2}


def build_stepper(data, precision):
    config = toy.config(settings={**FP16, "precision": precision})
    move_to_device(method := create_method(config, Dataset(data).schema), config, Ranks())
    return Stepper(method, config, Ranks())


def flat_weights(stepper):
    return torch.cat([parameter.detach().flatten() for parameter in stepper.parameters.values()])


def test_steps_that_overflow_are_skipped_and_the_first_that_fits_is_that_of_fp32(data, batch):
    batch = batch.slice(0, 8)  # fp16 is slow on a CPU
    half = build_stepper(data, "fp16")
    full = build_stepper(data, "fp32")
    start = flat_weights(half)
    skipped = -1
    half.loss_scale.scale.fill_(2.0**30)
    while torch.equal(flat_weights(half), start):
        half.step(batch, 0, 0.1)
        skipped += 1
    full.step(batch, 0, 0.1)
    assert skipped > 5
    assert half.loss_scale.scale == 2.0 ** (30 - skipped)
    assert not half.non_finite
    assert (flat_weights(half) - flat_weights(full)).norm() < 0.05 * (flat_weights(full) - start).norm()


def test_the_scale_grows_and_resumes(data, tmp_path, monkeypatch):
    monkeypatch.setattr("cbm_core.training.stepper.INITIAL_LOSS_SCALE", 2.0**17)
    monkeypatch.setattr("cbm_core.training.stepper.STEPS_BEFORE_GROWTH", 2)
    scale = LossScale(torch.device("cpu"))
    for has_overflowed in (False, True, False, False, False, False):
        scale.update(torch.tensor(has_overflowed))
    assert scale.scale == 2.0**18

    config = toy.config(settings={**FP16, **toy.RANDOM_VIEWS})
    toy.train_here(config, data, tmp_path / "whole")
    with pytest.raises(Crash):
        toy.train_here(config, data, tmp_path / "broken", CrashAt("baseline", 6))
    toy.train_here(config, data, tmp_path / "broken")
    torch.testing.assert_close(toy.weights(tmp_path / "broken"), toy.weights(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.full
def test_every_rank_sees_divergence(data, tmp_path):
    config = toy.config(settings={**FP16, "optimizer.lr": 1e20})
    assert [type(end) for end in on_ranks(2, partial(train_run, config, data, tmp_path, tmp_path))] == [Diverged] * 2


def test_features_that_overflow_are_never_stored(empty_registry, data, tmp_path):
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 16), torch.nn.Flatten())
    torch.nn.init.constant_(network[0].bias, 1e5)
    cbm_core.register_backbone("large", network)
    config = toy.config(settings={"precision": "fp16", "backbone.name": "large", "backbone.frozen": True})
    with pytest.raises(CbmError, match="large overflows in fp16"):
        toy.train_here(config, data, tmp_path)
    assert not list(tmp_path.rglob("*.npy"))
