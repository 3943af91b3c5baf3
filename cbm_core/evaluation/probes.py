"""Linear probes: how well the concepts can be read off each layer of a trained model."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from cbm_core.batch import Batch
from cbm_core.errors import UserError
from cbm_core.evaluation.collecting import Columns
from cbm_core.evaluation.concept_metrics import mean_scores, score_concepts
from cbm_core.evaluation.metrics import Metrics
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Predictor
from cbm_core.models.privileged import Tower
from cbm_core.models.solving import Scaling, minimise
from cbm_core.schema import Concept

TRUTH = "/truth"  # no layer has a slash in its name
PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)  # on the squared weights, for standardised inputs
PENALTY_WITHOUT_VAL = 1e-2
ITERATIONS = 40


def probed_layers(predictor: Predictor) -> dict[str, nn.Module]:
    """Each block of the backbone, its pooled features, and each fully connected layer after its activation."""
    layers = {f"backbone.{name}": block for name, block in _blocks(predictor.encoder.network)}
    layers["features"] = predictor.encoder
    # A tower's layers read privileged information too, so they do not describe the image.
    others = tuple(f"{name}." for name, module in predictor.named_modules() if isinstance(module, Encoder | Tower))
    heads = [(name, module) for name, module in predictor.named_modules() if not name.startswith(others)]
    for (name, module), (_, following) in pairwise([*heads, ("", predictor)]):
        if isinstance(module, nn.Linear):
            layers[name] = following if isinstance(following, nn.ReLU) else module
    return layers


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    def is_block(part: nn.Module) -> bool:
        return any(True for _ in part.children()) and any(True for _ in part.parameters())

    for name, child in module.named_children():
        is_container = isinstance(child, nn.Sequential | nn.ModuleList)
        if is_container and any(map(is_block, child.children())):
            yield from _blocks(child, f"{prefix}{name}.")
        elif is_block(child) or isinstance(child, nn.Linear):
            yield prefix + name, child


def activations(predictor: Predictor, batch: Batch) -> Columns:
    """Every probed layer's output for each row, averaged over positions, in one forward pass."""
    found: Columns = {}
    is_channels_last = str(getattr(predictor.encoder.network, "output_fmt", "")).endswith("NHWC")

    def keep(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if not isinstance(output, Tensor):
            return
        if name.startswith("backbone.") and output.ndim > 2:
            channels_first = output.ndim == 4 and not is_channels_last
            output = output.float().mean((2, 3)) if channels_first else output.float().flatten(1, -2).mean(1)
        found[name] = batch.per_row(output.flatten(1)[: len(batch)].float().clone())

    hooks = [layer.register_forward_hook(partial(keep, name)) for name, layer in probed_layers(predictor).items()]
    try:
        predictor(batch.image)
    finally:
        for hook in hooks:
            hook.remove()
    return {**found, TRUTH: batch.concepts}


def concept_cost(metrics: Metrics) -> float:
    return metrics.get("concept_error", 0) + metrics.get("concept_rmse", 0)


def probe_layer(layer: str, splits: Mapping[str, Columns], concepts: Sequence[Concept]) -> dict[str, Metrics]:
    """Fit on train, with the penalty that does best on val, and score the other splits."""
    train, truth = splits["train"][layer], splits["train"][TRUTH]
    if truth.isnan().all():
        raise UserError("No concept is known in the train split, so there is nothing to probe for.")
    mean, std = Scaling.of(train)
    inputs, layout = (train - mean) / std, ConceptLayout(concepts)
    row_weights = ~truth.isnan() / (~truth.isnan()).sum(0).clamp(min=1)
    weight = torch.zeros(train.shape[1], layout.width, requires_grad=True)
    bias = layout.prior_logits(truth).requires_grad_()

    def objective(penalty: float) -> Tensor:
        loss: Tensor = (layout.loss(inputs @ weight + bias, truth) * row_weights).sum()
        return loss + penalty * weight.square().sum()

    @torch.no_grad()
    def scores(split: Columns) -> Metrics:
        return mean_scores(score_concepts((split[layer] - mean) / std @ weight + bias, split[TRUTH], concepts))

    fits = []
    for penalty in PENALTIES if "val" in splits else [PENALTY_WITHOUT_VAL]:  # each starts from the last
        minimise(partial(objective, penalty), [weight, bias], ITERATIONS)
        fits.append({name: scores(split) for name, split in splits.items() if name != "train"})
    return min(fits, key=lambda fit: concept_cost(fit.get("val", {})))
