"""A finished model: `model.safetensors`, and a `model.json` that says how to rebuild and feed it."""

import warnings
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from cbm_core.answers.answer_file import load_answer_model
from cbm_core.answers.answer_model import AnswerModel
from cbm_core.config import RunConfig
from cbm_core.errors import Damaged, UserError
from cbm_core.methods import method_type
from cbm_core.migrations import MODEL_VERSION, upgrade_model_card
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Method, Predictor
from cbm_core.models.precision import agreed_precision
from cbm_core.models.pretrained import staged_weights
from cbm_core.models.transformers_backbone import Architecture
from cbm_core.plugins.loading import load_installed
from cbm_core.plugins.registry import Kind, find
from cbm_core.ranks import Ranks
from cbm_core.saved.private_names import hide_names, restore_names, save_names
from cbm_core.saved.run_address import find_run
from cbm_core.schema import ImageReading, Schema
from cbm_core.storage.files import Location, PathLike, locate, read_versioned, write_json
from cbm_core.storage.tensor_files import load_tensors, save_tensors

if TYPE_CHECKING:
    from cbm_core.inference.outputs import Outputs

MENDING = "Copy it again, or repeat the run's `cbm train` command, which writes it anew."
PLUGIN_KEYS = ("kind", "name", "origin", "checksum")


def place(model: nn.Module, config: RunConfig, ranks: Ranks) -> None:
    """Every rank must call this."""
    precision = agreed_precision(config.precision, ranks)
    for encoder in [module for module in model.modules() if isinstance(module, Encoder)]:
        encoder.place(ranks.device, precision, ranks.size)
    model.to(ranks.device)


def for_inference(config: RunConfig, ranks: Ranks) -> RunConfig:
    """A finished model runs in fp16 only if its config names that: one trained in another type may overflow."""
    precision = agreed_precision(config.precision, ranks)
    is_unasked = precision == "fp16" and config.precision != "fp16"
    return config.model_copy(update={"precision": "fp32" if is_unasked else precision})


def create_method(
    config: RunConfig,
    schema: Schema,
    fetch_weights: bool = True,
    store: Location | None = None,
    architecture: Architecture | None = None,
) -> Method[Any]:
    """The same seed gives the same initial weights on every rank. Pretrained ones may lie in `store`."""
    weights, architecture = staged_weights(config, store) if store else (None, architecture)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        encoder = Encoder(config.backbone, config.image_size, fetch_weights, weights, architecture)
        method = method_type(config.method.name)(config.method, schema, encoder)
    if not isinstance(getattr(method, "predictor", None), Predictor):
        raise UserError(f"The method {config.method.name} must set self.predictor to a cbm_core.Predictor.")
    return method


@dataclass(frozen=True, repr=False)
class SavedModel:
    predictor: Predictor
    schema: Schema
    config: RunConfig
    epoch: int
    image_reading: ImageReading = "viewed"  # as its data set's images were packed, and so as it reads new ones
    bit_depth: int | None = None  # of its training images, unless that is unknown or either depth is on their scale
    folder: Location | None = None  # where it was loaded from

    @cached_property
    def answer_model(self) -> AnswerModel:
        """How far to believe people's answers about the concepts."""
        return load_answer_model(self, self.folder)

    def __call__(self, images: Any, corrections: Any = None, *, answers: Any = None) -> "Outputs":
        """Predict for paths, files, PIL images, arrays or tensors of any size, which are read as in evaluation.

        `answers` are what a person says of the concepts, and are weighed against the image. `corrections` replace the
        concepts, to ask "what if". Each is a dict or a Series for all the images, or a list or a DataFrame with a row
        for each image.
        """
        from cbm_core.inference.outputs import outputs_for  # pandas is slow to import, and training does not need it

        return outputs_for(self, images, corrections, answers)

    def __repr__(self) -> str:
        return f"<{self.config.method.name} model of {self.schema.label.name}, on {self.config.backbone.name}>"

    def save(self, folder: Location) -> None:
        encoder = self.predictor.encoder
        save_tensors(folder / "model.safetensors", self.predictor.state_dict())
        card = {
            "format_version": MODEL_VERSION,
            "epoch": self.epoch,
            "preprocessing": {
                "image_size": self.config.image_size,
                "crop_fraction": self.config.crop_fraction,
                "interpolation": "bicubic",
                "image_reading": self.image_reading,
                "bit_depth": self.bit_depth,
                "mean": [round(value, 6) for value in encoder.pixel_mean.flatten().tolist()],
                "std": [round(value, 6) for value in encoder.pixel_std.flatten().tolist()],
            },
            "config": self.config.model_dump(mode="json"),
            "schema": hide_names(self.schema).model_dump(mode="json"),
            **self.predictor.card(),
        }
        if encoder.architecture:
            card["architecture"] = encoder.architecture
        if plugins := [each for each in self.config.plugins() if each.kind in ("method", "backbone")]:
            card["plugins"] = [{key: getattr(each, key) for key in PLUGIN_KEYS} for each in plugins]
        save_names(self.schema, folder)
        write_json(folder / "model.json", card)


class Card(NamedTuple):
    schema: Schema
    config: RunConfig
    epoch: int
    architecture: Architecture | None
    image_reading: ImageReading
    bit_depth: int | None


def load_model(run: PathLike) -> SavedModel:
    """Open a finished run's model on the CPU, in evaluation mode, with no download."""
    run = find_run(run)
    card = read_card(run)
    predictor = create_method(card.config, card.schema, fetch_weights=False, architecture=card.architecture).predictor
    try:
        predictor.load_state_dict(load_tensors(locate(run) / "model.safetensors"))
    except Damaged as damage:
        raise Damaged(f"{damage} {MENDING}") from None
    except RuntimeError as error:  # as after a change to a plug-in's layers
        raise UserError(f"The weights in {run} do not fit the model that its config builds: {error}") from None
    return SavedModel(
        predictor.eval(), card.schema, card.config, card.epoch, card.image_reading, card.bit_depth, locate(run)
    )


def read_card(run: PathLike) -> Card:
    folder = locate(find_run(run))
    if not (folder / "model.json").is_file():
        if (folder / "run.json").is_file():
            raise UserError(f"The run in {run} is not finished. Its `cbm train` command resumes it.")
        raise UserError(f"{run} holds no trained model: there is no model.json.")
    card = read_versioned(folder / "model.json", MODEL_VERSION)
    plugins = [{key: needed[key] for key in PLUGIN_KEYS} for needed in card.get("plugins", ())]
    if missing := [_how_to_load(run, **needed) for needed in plugins if not find(needed["kind"], needed["name"])]:
        raise UserError("\n".join([*missing, *load_installed()]))
    for needed in plugins:
        _warn_of_change(str(folder), **needed)
    try:
        card = upgrade_model_card(card)
        return Card(
            restore_names(Schema.model_validate(card["schema"]), folder),
            RunConfig.model_validate(card["config"]),
            card["epoch"],
            card.get("architecture"),
            card["preprocessing"]["image_reading"],
            card["preprocessing"]["bit_depth"],
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder / 'model.json'} is damaged, or from a later release: {error}") from None


def _how_to_load(run: PathLike, kind: Kind, name: str, origin: str, checksum: str) -> str:
    if origin == "__main__":
        remedy = "It was defined in a notebook or a script. Run that code first, or put it in a file for --plugin."
    else:
        remedy = f"Pass --plugin {origin}, or in Python call cbm_core.load_plugin({origin!r})."
        remedy += "" if origin.endswith(".py") else " Its package must be installed."
    return f"{run} needs the plug-in that defines the {kind} {name}. {remedy}"


def _warn_of_change(run: str, kind: Kind, name: str, origin: str, checksum: str) -> None:
    if (found := find(kind, name)) and found.origin == origin and found.checksum != checksum:
        _warn_once(f"The code of the {kind} {name} has changed since {run} was trained.")


@cache
def _warn_once(text: str) -> None:
    """A command may read a model's card several times."""
    warnings.warn(text, stacklevel=1)
