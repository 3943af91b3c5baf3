"""A finished model: `model.safetensors`, and a `model.json` that says how to rebuild and feed it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from cbm_core.config import RunConfig
from cbm_core.errors import UserError
from cbm_core.methods import method_type
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Method, Predictor
from cbm_core.models.precision import agreed_precision
from cbm_core.models.pretrained import staged_weights
from cbm_core.ranks import Ranks
from cbm_core.schema import Schema
from cbm_core.storage.files import Location, PathLike, locate, read_versioned, write_json
from cbm_core.storage.tensor_files import load_tensors, save_tensors

FORMAT_VERSION = 1


def place(model: nn.Module, config: RunConfig, ranks: Ranks) -> None:
    """Every rank must call this."""
    precision = agreed_precision(config.precision, ranks)
    for encoder in [module for module in model.modules() if isinstance(module, Encoder)]:
        encoder.place(ranks.device, precision, ranks.size)
    model.to(ranks.device)


def create_method(
    config: RunConfig, schema: Schema, fetch_weights: bool = True, store: Location | None = None
) -> Method[Any]:
    """The same seed gives the same initial weights on every rank. Pretrained ones may lie in `store`."""
    weights = staged_weights(config, store) if store else None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        encoder = Encoder(config.backbone, config.image_size, fetch_weights, weights)
        return method_type(config.method.name)(config.method, schema, encoder)


@dataclass(frozen=True)
class SavedModel:
    predictor: Predictor
    schema: Schema
    config: RunConfig
    epoch: int

    def save(self, folder: Location) -> None:
        encoder = self.predictor.encoder
        save_tensors(folder / "model.safetensors", self.predictor.state_dict())
        card = {
            "format_version": FORMAT_VERSION,
            "epoch": self.epoch,
            "preprocessing": {
                "image_size": self.config.image_size,
                "crop_fraction": self.config.crop_fraction,
                "interpolation": "bicubic",
                "mean": [round(value, 6) for value in encoder.pixel_mean.flatten().tolist()],
                "std": [round(value, 6) for value in encoder.pixel_std.flatten().tolist()],
            },
            "config": self.config.model_dump(mode="json"),
            "schema": self.schema.model_dump(mode="json"),
            **self.predictor.card(),
        }
        write_json(folder / "model.json", card)


class Card(NamedTuple):
    schema: Schema
    config: RunConfig
    epoch: int


def load_model(run: PathLike) -> SavedModel:
    """Open a finished run's model on the CPU, in evaluation mode, with no download."""
    card = read_card(run)
    predictor = create_method(card.config, card.schema, fetch_weights=False).predictor
    predictor.load_state_dict(load_tensors(locate(run) / "model.safetensors"))
    return SavedModel(predictor.eval(), *card)


def read_card(run: PathLike) -> Card:
    folder = locate(run)
    if not (folder / "model.json").is_file():
        if (folder / "sweep.json").is_file():
            raise UserError(f"{run} is a sweep. Name one of the runs in its trials/ folder.")
        if (folder / "run.json").is_file():
            raise UserError(f"The run in {run} is not finished. Its `cbm train` command resumes it.")
        raise UserError(f"{run} holds no trained model: there is no model.json.")
    card = read_versioned(folder / "model.json", FORMAT_VERSION)
    try:
        config, schema = RunConfig.model_validate(card["config"]), Schema.model_validate(card["schema"])
    except (KeyError, ValueError) as error:
        raise UserError(f"{folder / 'model.json'} is damaged, or from a later release: {error}") from None
    return Card(schema, config, card["epoch"])
