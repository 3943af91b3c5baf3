"""Optimizers, and the learning rate and image size as pure functions of the step, so that a resume needs no state."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from cbm_core.config import OptimizerConfig, RunConfig


def create_optimizer(parameters: Iterable[nn.Parameter], config: OptimizerConfig) -> torch.optim.Optimizer:
    """Always fused: that is faster, and can skip an update on a flag that stays on the device."""
    if config.name == "sgd":
        return torch.optim.SGD(
            parameters,
            config.lr,
            momentum=config.momentum,
            nesterov=config.nesterov,
            weight_decay=config.weight_decay,
            fused=True,
        )
    kind = torch.optim.AdamW if config.name == "adamw" else torch.optim.Adam
    betas = (config.momentum, 0.999)
    return kind(parameters, config.lr, betas, config.eps, config.weight_decay, fused=True)


def learning_rate(config: RunConfig, step: int, steps_per_epoch: int) -> float:
    peak, schedule = config.optimizer.lr, config.schedule
    floor = min(schedule.min_lr, peak)
    warmup = round(schedule.warmup_epochs * steps_per_epoch)
    if step < warmup:
        return peak * (step + 1) / warmup
    if schedule.name == "cosine":
        elapsed = (step - warmup) / (config.epochs * steps_per_epoch - warmup)
        return floor + (peak - floor) * (1 + math.cos(math.pi * elapsed)) / 2
    epoch = step // steps_per_epoch
    drops = epoch // schedule.every if schedule.every else sum(epoch >= at for at in schedule.milestones)
    return max(floor, peak * schedule.factor**drops)


def train_size(config: RunConfig, step: int, steps_per_epoch: int) -> int:
    """Each of `train_sizes` has an equal share of the steps."""
    sizes = config.train_sizes or (config.image_size,)
    return sizes[min(step * len(sizes) // (config.epochs * steps_per_epoch), len(sizes) - 1)]
