"""Optimizers, and the learning rate and image size as pure functions of the step, so that a resume needs no state."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from cbm_core.config import OptimizerConfig, RunConfig
from cbm_core.models.encoder import Encoder


def parameter_groups(method: nn.Module, config: OptimizerConfig) -> list[dict[str, Any]]:
    """Each group's `lr_scale` multiplies the schedule's rate."""
    networks = [module.network for module in method.modules() if isinstance(module, Encoder)]
    in_backbone = {parameter for network in networks for parameter in network.parameters()}
    exempt = {p for network in networks for name, p in network.named_parameters() if name in _no_decay(network)}
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in (parameter for parameter in method.parameters() if parameter.requires_grad):
        scale = config.backbone_lr / config.lr if config.backbone_lr and parameter in in_backbone else 1.0
        decays = config.decay_norms_and_biases or (parameter.ndim > 1 and parameter not in exempt)
        groups.setdefault((scale, config.weight_decay if decays else 0.0), []).append(parameter)
    return [{"params": own, "lr_scale": scale, "weight_decay": decay} for (scale, decay), own in groups.items()]


def _no_decay(network: Any) -> Collection[str]:
    """timm's networks name their position embeddings and class tokens."""
    return network.no_weight_decay() if hasattr(network, "no_weight_decay") else ()


def create_optimizer(parameters: list[dict[str, Any]], config: OptimizerConfig) -> torch.optim.Optimizer:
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
