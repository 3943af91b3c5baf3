"""Builds the optimizer, and computes each step's learning rate and image size.

Both depend only on the config and the step's number, so a checkpoint needs no state for them.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from cbm_core.config import OptimizerConfig, RunConfig
from cbm_core.models.encoder import Encoder


def parameter_groups(method: nn.Module, config: OptimizerConfig) -> list[dict[str, Any]]:
    """Group the trained parameters of `method` by the learning rate and weight decay that `config` gives them.

    Each group has an `lr_scale`, which multiplies the schedule's learning rate.
    """
    backbones = [module.network for module in method.modules() if isinstance(module, Encoder)]
    in_backbone = {parameter for backbone in backbones for parameter in backbone.parameters()}
    exempt = {
        parameter
        for backbone in backbones
        for name, parameter in backbone.named_parameters()
        if name in _names_without_decay(backbone)
    }
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in method.parameters():
        if not parameter.requires_grad:
            continue
        scale = config.backbone_lr / config.lr if config.backbone_lr and parameter in in_backbone else 1.0
        decays = config.decay_norms_and_biases or (parameter.ndim > 1 and parameter not in exempt)
        groups.setdefault((scale, config.weight_decay if decays else 0.0), []).append(parameter)
    return [{"params": members, "lr_scale": scale, "weight_decay": decay} for (scale, decay), members in groups.items()]


def _names_without_decay(network: Any) -> Collection[str]:
    """Return the parameters that a timm `network` exempts from decay: its position embeddings and class tokens."""
    return network.no_weight_decay() if hasattr(network, "no_weight_decay") else ()


def create_optimizer(parameters: list[dict[str, Any]], config: OptimizerConfig) -> torch.optim.Optimizer:
    """Build the optimizer that `config` names, for the groups of `parameters` from `parameter_groups`.

    It is always a fused one. That is faster, and can skip an update because of a flag on the device, without the CPU
    waiting to read that flag.
    """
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
    """Return the learning rate of one step.

    Args:
        config: The stage's config, with the peak rate, the schedule and the number of epochs.
        step: The number of steps taken before this one.
        steps_per_epoch: The number of steps in an epoch.
    """
    peak = config.optimizer.lr
    schedule = config.schedule
    floor = min(schedule.min_lr, peak)
    warmup = round(schedule.warmup_epochs * steps_per_epoch)
    if step < warmup:
        return peak * (step + 1) / warmup
    if schedule.name == "cosine":
        elapsed = (step - warmup) / (config.epochs * steps_per_epoch - warmup)
        return floor + (peak - floor) * (1 + math.cos(math.pi * elapsed)) / 2
    epoch = step // steps_per_epoch
    drops = epoch // schedule.every if schedule.every else sum(epoch >= milestone for milestone in schedule.milestones)
    return max(floor, peak * schedule.factor**drops)


def train_size(config: RunConfig, step: int, steps_per_epoch: int) -> int:
    """Return the image size of one training step. Each of `train_sizes` gets an equal share of the steps.

    Args:
        config: The stage's config.
        step: The number of steps taken before this one.
        steps_per_epoch: The number of steps in an epoch.
    """
    sizes = config.train_sizes or (config.image_size,)
    return sizes[min(step * len(sizes) // (config.epochs * steps_per_epoch), len(sizes) - 1)]
