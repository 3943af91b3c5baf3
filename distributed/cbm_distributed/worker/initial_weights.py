"""Builds a method with the weights that it starts from: random, pretrained, or those that `init_from` names."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from cbm_core.confidence.stored import split_tensors
from cbm_core.config import PLUGIN_PREFIX, RunConfig
from cbm_core.errors import UserError, short_list
from cbm_core.events import Emit, Notice
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Method
from cbm_core.parts.encoder import PartEncoder
from cbm_core.saved.model import ModelCard, create_method, read_card
from cbm_core.saved.transfer import names_by_kind, transfer_weights
from cbm_core.schema import Schema
from cbm_core.storage.files import Location, local_copy, read_json, to_location
from cbm_core.storage.tensor_files import Tensors, load_tensors, tensors_checksum
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.stage_plan import plan_stages

ENCODER_STATISTICS = ("pixel_mean", "pixel_std", "feature_mean", "feature_std")
CHANGED_BY_CALIBRATION = ("head.", "logit_factor", "thresholds")


@dataclass(frozen=True)
class SourceRun:
    """The finished run that `init_from` names."""

    folder: Location
    card: ModelCard
    weights: Tensors  # of its predictor

    def copy_heads(self, method: Method[Any], schema: Schema, emit: Emit) -> None:
        """Copy all weights beyond the backbone into `method`, matching classes and concepts by name.

        Call this after `method.prepare`, which sets the biases of new concepts.

        Args:
            method: The new run's method.
            schema: The new run's classes and concepts.
            emit: Receives a notice about what was copied.
        """
        old_schema = self.card.schema
        source = create_method(self.card.config, old_schema, fetch_weights=False, architecture=self.card.architecture)
        weights = {**self._training_only_weights(), **{f"predictor.{k}": v for k, v in self.weights.items()}}
        if getattr(source.predictor, "reads_logits", False) != getattr(method.predictor, "reads_logits", False):
            # One head reads logits, and the other probabilities.
            weights = {name: tensor for name, tensor in weights.items() if not name.startswith("predictor.head.")}
        not_copied = transfer_weights(source, old_schema, weights, method, schema)
        if isinstance(source.predictor, Correctable) and "predictor.head.layers.0.weight" not in not_copied:
            source.predictor.input_mask = self.weights.get("input_mask")
            flags = zip(old_schema.concepts, source.predictor.varies, strict=True)
            read = {concept.name for concept, is_read in flags if is_read}
            # The copied head was fitted with these inputs, and needs them.
            if isinstance(method.predictor, Correctable):
                method.predictor.unhide_concepts(torch.tensor([concept.name in read for concept in schema.concepts]))
        emit(Notice(self._describe_start(schema, method.needs_concepts, not_copied)))

    def _describe_start(self, schema: Schema, has_concepts: bool, not_copied: Iterable[str]) -> str:
        """Say how many of the new classes and concepts this run knows, and which layers were not copied."""
        known = []
        if old_classes := set(names_by_kind(self.card.schema)["classes"]):
            classes = schema.label.names
            known.append(f"{len(old_classes & set(classes)):,} of {len(classes):,} {schema.label.kind_in_words}")
        if has_concepts:
            old_concepts = {concept.name for concept in self.card.schema.concepts}
            count = sum(concept.name in old_concepts for concept in schema.concepts)
            known.append(f"{count:,} of {len(schema.concepts):,} concepts")
        text = f"Starting from {self.folder}"
        text += f", which knows {' and '.join(known)}." if known else "."
        if layers := dict.fromkeys(name.removeprefix("predictor.").rpartition(".")[0] for name in not_copied):
            text += f" These layers start afresh: {short_list(layers, 4)}."
        return text

    def _training_only_weights(self) -> Tensors:
        """Return the weights of the run's last stage, or none if that stage is gone.

        They include layers that the saved model lacks, such as TRAM's tower.
        """
        config = plan_stages(self.card.config).config
        for path in RunFolder(self.folder).store().glob(f"{config.method.name}-*/stage.json"):
            if _without_plugins(read_json(path)["inputs"]["config"]) == _without_plugins(config.stage_inputs()):
                stored = load_tensors(path.parent / "weights.safetensors")  # a shared store may hold other data's
                unscaled = [name for name in self.weights if not name.startswith(CHANGED_BY_CALIBRATION)]
                expected = {f"predictor.{name}": self.weights[name] for name in unscaled}
                if all(name in stored and tensor.equal(stored[name]) for name, tensor in expected.items()):
                    return stored
        return {}


@dataclass(frozen=True)
class InitialMethod:
    """A method before training, and where its weights came from."""

    method: Method[Any]
    checksum: str | None  # of the weights, since a hub or a file may change them. None if they follow from the seed
    source: SourceRun | None = None


def initial_method(config: RunConfig, schema: Schema, store: Location) -> InitialMethod:
    """Build the config's method, with its initial backbone weights.

    The heads of a run that `init_from` names are copied later, by `SourceRun.copy_heads`.

    Args:
        config: The stage's config.
        schema: The data's label, concepts and privileged columns.
        store: The folder of stages, which may hold a copy of the pretrained weights.

    Raises:
        UserError: If the weights that `init_from` names do not fit.
    """
    if config.init_from is None:
        method = create_method(config, schema, store=store)
        return InitialMethod(method, method.predictor.encoder.checksum(with_weights=config.backbone.pretrained))
    if (path := to_location(config.init_from)).is_file():
        method = create_method(config, schema, fetch_weights=False)
        _load_backbone(method, _read_weights_file(path), path)
        return InitialMethod(method, method.predictor.encoder.checksum())

    source = SourceRun(path, read_card(path), split_tensors(load_tensors(path / "model.safetensors"))[0])
    if (name := source.card.config.backbone.name) != config.backbone.name:
        raise UserError(f"init_from: {path} has the backbone {name}, and this run has {config.backbone.name}.")
    old_parts = source.card.schema.parts if source.card.config.backbone.parts else ()
    if old_parts != (new_parts := schema.parts if config.backbone.parts else ()):
        old, new = (f"the parts {short_list(parts)}" if parts else "no parts" for parts in (old_parts, new_parts))
        raise UserError(f"init_from: {path} finds {old}, and this run would find {new}. Train without init_from.")
    method = create_method(config, schema, fetch_weights=False, architecture=source.card.architecture)
    _load_backbone(
        method, {key.removeprefix("encoder.network."): tensor for key, tensor in source.weights.items()}, path
    )
    for encoder in _encoders(method):
        for statistic in ENCODER_STATISTICS:
            encoder.get_buffer(statistic).copy_(source.weights[f"encoder.{statistic}"])
        if isinstance(encoder, PartEncoder):
            finder = encoder.finder
            finder.load_state_dict({name: source.weights[f"encoder.finder.{name}"] for name in finder.state_dict()})
        # Standardising magnifies small changes in the features, so batch norm must not switch to a batch's statistics.
        encoder.keeps_norm_statistics = bool((encoder.feature_std != 1).any())
        if encoder.dense and source.card.config.backbone.dense == config.backbone.dense:
            encoder.dense.load_state_dict({key: source.weights[f"encoder.dense.{key}"] for key in ("weight", "bias")})
    return InitialMethod(method, tensors_checksum(source.weights), source)


def _encoders(method: Method[Any]) -> list[Encoder]:
    return [module for module in method.modules() if isinstance(module, Encoder)]


def _read_weights_file(path: Location) -> Tensors:
    """Return the state dict in the file at `path`. Raise UserError if it holds none."""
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
    """Load `weights`, which come from `path`, into each backbone of `method`. Raise UserError if any is missing.

    Other tensors, such as a classifier's, are ignored.
    """
    for encoder in _encoders(method):
        state = encoder.network.state_dict()
        counters = {name: tensor for name, tensor in state.items() if name.endswith("num_batches_tracked")}
        given = {name: weights.get(name, counters.get(name)) for name in state}
        if unfit := [name for name, tensor in given.items() if getattr(tensor, "shape", None) != state[name].shape]:
            text = f"init_from: {path} does not fit {encoder.config.name} with this run's backbone.* and image_size"
            raise UserError(f"{text}. These are missing or have another shape: {short_list(unfit, 3)}.")
        encoder.network.load_state_dict(given)


def _without_plugins(inputs: dict[str, Any]) -> dict[str, Any]:
    """Return a stage's inputs without the checksums of plug-ins."""
    return {key: value for key, value in inputs.items() if not key.startswith(PLUGIN_PREFIX)}
