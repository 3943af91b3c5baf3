"""Linear probes, which measure how well the concepts can be read from each layer of a trained model."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from cbm_core.batch import Batch
from cbm_core.errors import UserError
from cbm_core.evaluation.collecting import Columns
from cbm_core.evaluation.concept_metrics import mean_concept_scores, score_concepts
from cbm_core.evaluation.metrics import Metrics
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Predictor
from cbm_core.models.privileged import Tower
from cbm_core.models.row_blocks import RowBlock, row_blocks
from cbm_core.models.solving import Scaling, minimise_mean
from cbm_core.schema import Concept

TRUE_CONCEPTS = "/truth"  # the key of the true concepts among the activations. No layer has a slash in its name
PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)  # on the squared weights, for standardised inputs
PENALTY_WITHOUT_VAL = 1e-2
ITERATIONS = 40


def probed_layers(predictor: Predictor) -> dict[str, nn.Module]:
    """Return the modules of `predictor` whose outputs are probed, by name, from the input to the output.

    They are each block of the backbone, its pooled features, and each fully connected layer after its activation.
    """
    layers = {f"backbone.{name}": block for name, block in _backbone_blocks(predictor.encoder.network)}
    layers["features"] = predictor.encoder
    # A tower's layers read privileged information too, so they do not describe the image.
    skipped = tuple(f"{name}." for name, module in predictor.named_modules() if isinstance(module, Encoder | Tower))
    head_modules = [(name, module) for name, module in predictor.named_modules() if not name.startswith(skipped)]
    for (name, module), (_, following) in pairwise([*head_modules, ("", None)]):
        if isinstance(module, nn.Linear):
            layers[name] = following if isinstance(following, nn.ReLU) else module
    return layers


def _backbone_blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the name and module of each block, and of each linear layer outside a block. Lists of blocks are opened."""

    def is_block(part: nn.Module) -> bool:
        return bool(list(part.children()) and list(part.parameters()))

    for name, child in module.named_children():
        is_container = isinstance(child, nn.Sequential | nn.ModuleList)
        if is_container and any(map(is_block, child.children())):
            yield from _backbone_blocks(child, f"{prefix}{name}.")
        elif is_block(child) or isinstance(child, nn.Linear):
            yield prefix + name, child


def layer_activations(predictor: Predictor, batch: Batch) -> Columns:
    """Run `predictor` on `batch` once, and return each probed layer's output (rows, width), by the layer's name.

    The output of a backbone's block is averaged over its positions. The true concepts have the key `TRUE_CONCEPTS`.
    """
    outputs: Columns = {}
    is_channels_last = str(getattr(predictor.encoder.network, "output_fmt", "")).endswith("NHWC")

    def keep_output(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if not isinstance(output, Tensor):
            return
        if name.startswith("backbone.") and output.ndim > 2:
            is_channels_first = output.ndim == 4 and not is_channels_last
            output = output.float().mean((2, 3)) if is_channels_first else output.float().flatten(1, -2).mean(1)
        outputs[name] = batch.per_row(output.flatten(1)[: len(batch)].float().clone())

    layers = probed_layers(predictor)
    hooks = [layer.register_forward_hook(partial(keep_output, name)) for name, layer in layers.items()]
    try:
        predictor(batch.image)
    finally:
        for hook in hooks:
            hook.remove()
    return {**outputs, TRUE_CONCEPTS: batch.concepts}


def concept_cost(metrics: Metrics) -> float:
    """Return the concepts' error plus their RMSE from `metrics`, as one number by which probes are compared."""
    return metrics.get("concept_error", 0) + metrics.get("concept_rmse", 0)


def probe_layer(layer: str, splits: Mapping[str, Columns], concepts: Sequence[Concept]) -> dict[str, Metrics]:
    """Fit a linear map from one layer's standardised output to the concepts on train, and score it on the other splits.

    It is a logistic regression, or a linear one for a real concept, with the L2 penalty that does best on val.

    Args:
        layer: The layer's name.
        splits: The result of `layer_activations` for all rows of each split, by the split's name.
        concepts: The concepts, in the order of the true values' columns.

    Returns:
        The concept metrics of each split except train.

    Raises:
        UserError: If no concept is known in train.
    """
    truth = splits["train"][TRUE_CONCEPTS]
    is_known = ~truth.isnan()
    if not is_known.any():
        raise UserError("No concept is known in the train split, so there is nothing to probe for.")
    mean, std = Scaling.of(splits["train"][layer])
    inputs = (splits["train"][layer] - mean) / std
    layout = ConceptLayout(concepts)
    row_weights = is_known / is_known.sum(0).clamp(min=1)  # every concept counts equally
    weight = torch.zeros(inputs.shape[1], layout.width, requires_grad=True)
    bias = layout.prior_logits(truth).requires_grad_()

    def objective(penalty: float, block: RowBlock) -> Tensor:
        rows = block.rows
        loss: Tensor = (layout.loss(inputs[rows] @ weight + bias, truth[rows]) * row_weights[rows]).sum()
        return loss / block.share + penalty * weight.square().sum()

    @torch.no_grad()
    def score(split: Columns) -> Metrics:
        return mean_concept_scores(
            score_concepts((split[layer] - mean) / std @ weight + bias, split[TRUE_CONCEPTS], concepts)
        )

    fits = []
    for penalty in PENALTIES if "val" in splits else [PENALTY_WITHOUT_VAL]:  # each fit starts from the one before
        minimise_mean(partial(objective, penalty), row_blocks(len(inputs), layout.width), [weight, bias], ITERATIONS)
        fits.append({name: score(split) for name, split in splits.items() if name != "train"})
    return min(fits, key=lambda fit: concept_cost(fit.get("val", {})))
