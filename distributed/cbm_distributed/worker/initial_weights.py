"""A method with the weights that it starts from: random, pretrained, or those that `init_from` names."""

from dataclasses import dataclass
from typing import Any

import torch

from cbm_core.config import PLUGIN_PREFIX, RunConfig
from cbm_core.errors import UserError, some
from cbm_core.events import Emit, Notice
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Method
from cbm_core.saved.model import Card, create_method, read_card
from cbm_core.saved.transfer import names_in, transfer
from cbm_core.schema import Schema
from cbm_core.storage.files import Location, local_copy, locate, read_json
from cbm_core.storage.tensor_files import Tensors, load_tensors, tensors_checksum
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.stage_plan import plan_stages

ENCODER_STATISTICS = ("pixel_mean", "pixel_std", "feature_mean", "feature_std")


@dataclass(frozen=True)
class SourceRun:
    folder: Location
    card: Card
    weights: Tensors  # its predictor's

    def copy_heads(self, method: Method[Any], schema: Schema, emit: Emit) -> None:
        """Everything beyond the backbone. It comes after `prepare`, which sets the biases of new concepts."""
        config, old = self.card.config, self.card.schema
        source = create_method(config, old, fetch_weights=False, architecture=self.card.architecture)
        weights = {**self._training_only_weights(), **{f"predictor.{k}": v for k, v in self.weights.items()}}
        if getattr(source.predictor, "reads_logits", False) != getattr(method.predictor, "reads_logits", False):
            # One head reads logits, and the other probabilities.
            weights = {name: own for name, own in weights.items() if not name.startswith("predictor.head.")}
        left = transfer(source, old, weights, method, schema)
        if isinstance(source.predictor, Correctable) and "predictor.head.layers.0.weight" not in left:
            source.predictor.input_mask = self.weights.get("input_mask")
            read = {c.name for c, is_read in zip(old.concepts, source.predictor.varies, strict=True) if is_read}
            if isinstance(
                method.predictor, Correctable
            ):  # the copied head was fitted with these inputs, and needs them
                method.predictor.read_again(torch.tensor([c.name in read for c in schema.concepts]))
        before, now = set(names_in(old)["classes"]), {c.name for c in old.concepts}
        known = [f"{len(before & set(schema.label.classes)):,} of {len(schema.label.classes):,} classes"] * bool(before)
        known += [
            f"{sum(c.name in now for c in schema.concepts):,} of {len(schema.concepts):,} concepts"
        ] * method.needs_concepts
        layers = dict.fromkeys(name.removeprefix("predictor.").rpartition(".")[0] for name in left)
        fresh = f" These layers start afresh: {some(layers, 4)}." if layers else ""
        emit(Notice(f"Starting from {self.folder}{', which knows ' * bool(known)}{' and '.join(known)}.{fresh}"))

    def _training_only_weights(self) -> Tensors:
        """Such as TRAM's tower. They lie in the run's last stage, if that is still there."""
        config = plan_stages(self.card.config).config
        for path in RunFolder(self.folder).store().glob(f"{config.method.name}-*/stage.json"):
            if _without_plugins(read_json(path)["inputs"]["config"]) == _without_plugins(config.stage_inputs()):
                stored = load_tensors(path.parent / "weights.safetensors")  # a shared store may hold other data's
                if all(own.equal(stored.get(f"predictor.{name}", own + 1)) for name, own in self.weights.items()):
                    return stored
        return {}


@dataclass(frozen=True)
class Initial:
    method: Method[Any]
    checksum: str | None  # a hub or a file may give other weights under the same name. Random ones follow the seed
    source: SourceRun | None = None


def initial_method(config: RunConfig, schema: Schema, store: Location) -> Initial:
    if config.init_from is None:
        method = create_method(config, schema, store=store)
        return Initial(method, method.predictor.encoder.checksum(with_weights=config.backbone.pretrained))
    if (path := locate(config.init_from)).is_file():
        method = create_method(config, schema, fetch_weights=False)
        _load_backbone(method, _read_weights_file(path), path)
        return Initial(method, method.predictor.encoder.checksum())

    source = SourceRun(path, read_card(path), load_tensors(path / "model.safetensors"))
    if (name := source.card.config.backbone.name) != config.backbone.name:
        raise UserError(f"init_from: {path} has the backbone {name}, and this run has {config.backbone.name}.")
    method = create_method(config, schema, fetch_weights=False, architecture=source.card.architecture)
    _load_backbone(method, {key.removeprefix("encoder.network."): own for key, own in source.weights.items()}, path)
    for encoder in _encoders(method):
        for statistic in ENCODER_STATISTICS:
            encoder.get_buffer(statistic).copy_(source.weights[f"encoder.{statistic}"])
        # Standardised features magnify small changes, such as that from stored statistics to a batch's own.
        encoder.keeps_norm_statistics = bool((encoder.feature_std != 1).any())
        if encoder.dense and source.card.config.backbone.dense == config.backbone.dense:
            encoder.dense.load_state_dict({key: source.weights[f"encoder.dense.{key}"] for key in ("weight", "bias")})
    return Initial(method, tensors_checksum(source.weights), source)


def _encoders(method: Method[Any]) -> list[Encoder]:
    return [module for module in method.modules() if isinstance(module, Encoder)]


def _read_weights_file(path: Location) -> Tensors:
    from timm.models import load_state_dict  # it unpickles tensors only

    if not path.stat().st_size:
        raise UserError(f"init_from: {path} is empty.")
    try:
        with local_copy(path) as copy:
            weights: Tensors = load_state_dict(str(copy), weights_only=True)
    except Exception as error:  # torch and safetensors raise many unrelated types
        text = f"init_from: {path} is not a state dict in a .safetensors, .pt or .pth file"
        raise UserError(f"{text} ({str(error).partition('.')[0][:120]}).") from None
    if "encoder.pixel_mean" in weights:
        raise UserError(f"init_from: {path} is a run's model. Name the run's folder.")
    return weights


def _load_backbone(method: Method[Any], weights: Tensors, path: Location) -> None:
    """All of it. Other tensors, such as a classifier's, are left out."""
    for encoder in _encoders(method):
        own = encoder.network.state_dict()
        given = {name: weights.get(name, own[name] if name.endswith("num_batches_tracked") else None) for name in own}
        if unfit := [name for name, tensor in given.items() if getattr(tensor, "shape", None) != own[name].shape]:
            text = f"init_from: {path} does not fit {encoder.config.name} with this run's backbone.* and image_size"
            raise UserError(f"{text}. These are missing or have another shape: {some(unfit, 3)}.")
        encoder.network.load_state_dict(given)


def _without_plugins(inputs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in inputs.items() if not key.startswith(PLUGIN_PREFIX)}
