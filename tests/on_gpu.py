"""What the tests on a real GPU share with those on a pretend one."""

import torch

import toy
from cbm_core.events import ignore_event
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.worker.training import train_run

GPU = Worker(Ranks(device=torch.device("cuda", 0)), 2)
CPU = Worker(Ranks(), 1)
EXACT = {**toy.RANDOM_VIEWS, "precision": "fp32", "optimizer.name": "sgd", "optimizer.lr": 0.02, "select": "last"}


def train(config, data, run, emit=ignore_event):
    return train_run(config, data, run, run / "stages", Worker(GPU.ranks, 2, emit))
