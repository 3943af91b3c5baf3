"""Builds, saves and loads a model. Its files are `model.safetensors` and a card, `model.json`, that describes it."""

import re
import warnings
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from cbm_core.answers.answer_file import load_answer_model
from cbm_core.answers.answer_model import AnswerModel
from cbm_core.confidence.familiarity import Familiarity
from cbm_core.confidence.promise import Promise, TrackRecord
from cbm_core.confidence.stored import as_tensors, split_tensors
from cbm_core.config import Precision, RunConfig
from cbm_core.errors import Damaged, UserError
from cbm_core.methods import method_type
from cbm_core.migrations import MODEL_VERSION, upgrade_model_card
from cbm_core.models.embedding_encoder import EmbeddingEncoder, check_input_settings
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Method, Predictor
from cbm_core.models.precision import agreed_precision
from cbm_core.models.pretrained import load_stored_pretrained_weights
from cbm_core.models.transformers_backbone import Architecture
from cbm_core.parts.encoder import PartEncoder
from cbm_core.plugins.loading import load_installed_plugins
from cbm_core.plugins.registry import find_plugin
from cbm_core.ranks import Ranks
from cbm_core.saved.private_names import hide_names, restore_names, save_names
from cbm_core.saved.run_address import find_run
from cbm_core.schema import ImageReading, Schema
from cbm_core.storage.files import Location, PathLike, read_versioned_json, to_location, write_json
from cbm_core.storage.tensor_files import load_tensors, save_tensors

if TYPE_CHECKING:
    from cbm_core.images.decoding import Pixels
    from cbm_core.inference.engine import ModelInput
    from cbm_core.inference.outputs import Outputs

REMEDY_FOR_DAMAGE = "Copy it again, or repeat the run's `cbm train` command, which writes it anew."
PLUGIN_KEYS = ("kind", "name", "origin", "checksum")


def move_to_device(model: nn.Module, config: RunConfig, ranks: Ranks) -> None:
    """Move a model to this rank's device, and set its encoders to the precision that all ranks can use.

    Args:
        model: A method, a predictor or an encoder.
        config: The config whose `precision` applies.
        ranks: The ranks that run the model. Every one of them must call this function.
    """
    precision = agreed_precision(config.precision, ranks)
    for encoder in [module for module in model.modules() if isinstance(module, Encoder)]:
        encoder.place(ranks.device, precision, ranks.size)
    model.to(ranks.device)


def with_inference_precision(config: RunConfig, ranks: Ranks) -> RunConfig:
    """Return `config` with the precision in which a finished model predicts on the devices of `ranks`.

    That is fp16 only if the config names fp16, because a model that was trained in another type may overflow in it.
    """
    precision = agreed_precision(config.precision, ranks)
    may_overflow = precision == "fp16" and config.precision != "fp16"
    return config.model_copy(update={"precision": "fp32" if may_overflow else precision})


def create_method(
    config: RunConfig,
    schema: Schema,
    fetch_weights: bool = True,
    store: Location | None = None,
    architecture: Architecture | None = None,
) -> Method[Any]:
    """Build the method that a config names, with its encoder. The same seed gives the same weights on every rank.

    Args:
        config: Names the method, the backbone and the seed.
        schema: The label, concepts and privileged columns of the data.
        fetch_weights: Whether to load the backbone's pretrained weights. A saved model brings its weights with it.
        store: A folder of stages that may hold the pretrained weights, so that they are not downloaded again.
        architecture: A `transformers:` backbone's architecture, from a model's card.

    Returns:
        The untrained method.
    """
    method_class = method_type(config.method.name)
    check_input_settings(config, schema)
    if config.backbone.parts and not schema.parts:
        raise UserError("backbone.parts needs clicked parts, and the data has none. Pack it with --parts.")
    if config.backbone.parts and method_class.needs_concepts and not method_class.reads_parts:
        raise UserError(
            f"{config.method.name} cannot read concepts at their parts. Use sequential or independent, or set "
            "backbone.parts=false."
        )
    weights = None
    if store:
        weights, architecture = load_stored_pretrained_weights(config, store)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        arguments = config.backbone, config.image_size, fetch_weights, weights, architecture
        if config.backbone.parts:
            encoder: Encoder = PartEncoder(*arguments, parts=len(schema.parts), gives_parts=method_class.reads_parts)
        elif schema.embedding:
            encoder = EmbeddingEncoder(config.backbone, schema.embedding.width)
        else:
            encoder = Encoder(*arguments)
        method = method_class(config.method, schema, encoder)
    if not isinstance(getattr(method, "predictor", None), Predictor):
        raise UserError(f"The method {config.method.name} must set self.predictor to a cbm_core.Predictor.")
    return method


@dataclass(frozen=True, repr=False)
class SavedModel:
    """A trained model, as `load_model` returns it. Call it with images to predict.

    Attributes:
        predictor: The `nn.Module`. It takes a batch of resized images, as uint8 or as floats from 0 to 1, and returns
            the logits of the label and of the concepts, computed in fp32. After `model.predictor.cuda()`, calls of the
            model run on the GPU.
        schema: The names of the classes and the concepts.
        config: The config of its run.
        epoch: The epoch whose weights it has.
        image_reading: How its training images were read when they were packed. It reads new images in the same way.
        bit_depth: The bits of its training images, if images of the other depth may be on another scale.
        folder: Where it was loaded from.
        familiarity: What its training images look like. A model of release 0.1.0 has none.
        track_record: How sure it was of the val images, and whether it was right.
    """

    predictor: Predictor
    schema: Schema
    config: RunConfig
    epoch: int
    image_reading: ImageReading = "viewed"
    bit_depth: int | None = None
    folder: Location | None = None
    familiarity: Familiarity | None = None
    track_record: TrackRecord | None = None

    def __call__(
        self,
        images: Any,
        corrections: Any = None,
        *,
        answers: Any = None,
        explain: bool = False,
        min_accuracy: float | None = None,
    ) -> "Outputs":
        """Predict for images, in the same way as `cbm predict` and `cbm serve`.

        The backbone computes in the run's `precision`, as in evaluation. By default that is bf16 if the device has it.

        Args:
            images: One image, a list or a Series of images, or a batch with four dimensions. An image is a path, a
                file or its bytes, a PIL image, an array (height, width, channels) or a tensor (channels, height,
                width), of any size. A model of embeddings takes vectors: an array (rows, numbers), or a DataFrame.
            corrections: Values that replace the predicted concepts, to ask "what if". Give a dict or a Series for all
                the images, or a list of those or a DataFrame with a row for each image.
            answers: What a person says about the concepts, in the same forms. Answers are weighed against the image,
                and each result names the next question. Give `{}` to get the first question.
            explain: Add to each result the concepts' contributions, and the concept to check next.
            min_accuracy: Give a label only where the model is sure enough that this share of its labels is right.

        Returns:
            `labels`, `probabilities` and `concepts` as tables, and `results` with the dict that `cbm serve` gives for
            each image.

        Raises:
            UserError: If an image cannot be read, the model cannot take the values, or it cannot promise the accuracy.
        """
        from cbm_core.inference.outputs import call_model  # pandas is slow to import, and training does not need it

        return call_model(self, images, corrections, answers, explain, min_accuracy)

    def promise(self, min_accuracy: float, *, with_answers: bool = False) -> Promise:
        """Return the rule by which the model keeps a promised accuracy.

        Args:
            min_accuracy: The share of its labels that must be right.
            with_answers: Whether it asks people until it is sure enough.

        Returns:
            The `threshold` of probability from which it answers, the `share_answered` on val, and a `sentence`.

        Raises:
            UserError: If val is too small, or has too many mistakes.
        """
        from cbm_core.inference.engine import promise_for

        return promise_for(self, min_accuracy, self.answer_model if with_answers else None)

    def __repr__(self) -> str:
        return f"<{self.config.method.name} model of {self.schema.label.name}, on {self.config.backbone.name}>"

    @property
    def thresholds(self) -> dict[str, float]:
        """For each finding, the probability from which the model calls it present. Other labels have none."""
        findings = self.schema.label.findings
        return dict(zip(findings, self.predictor.finding_thresholds(len(findings)), strict=True))

    @cached_property
    def answer_model(self) -> AnswerModel:
        """The model of how far to believe people's answers about the concepts."""
        return load_answer_model(self, self.folder)

    @property
    def device(self) -> torch.device:
        """The device that the encoder is on."""
        return self.predictor.encoder.pixel_mean.device

    @property
    def inference_precision(self) -> Precision:
        """The floating-point type in which the backbone predicts on its present device."""
        return with_inference_precision(self.config, Ranks(device=self.device)).precision

    def read_image(self, image: Any) -> "Pixels":
        """Return the whole `image` as upright RGB pixels, read in the same way as the training images.

        For a model of embeddings, `image` is one vector, and so is the result.

        Raises:
            UnusableImage: If it is not an image, or its pixels are on another scale than those of the training images.
        """
        from cbm_core.images.inputs import read_pixels  # the image libraries are slow to import
        from cbm_core.images.vectors import read_vector

        if self.schema.embedding:
            return read_vector(image, self.schema.embedding)
        return read_pixels(image, self.image_reading, self.bit_depth)

    def resize_image(self, pixels: "Pixels") -> "ModelInput":
        """Fit a whole image's `pixels` to the model's square, as in evaluation. A vector stays as it is."""
        from cbm_core.images.inputs import model_input
        from cbm_core.images.resizing import view_in_image
        from cbm_core.inference.engine import ModelInput

        if self.schema.embedding:
            return ModelInput(pixels, (0, 0, 1, 1))
        height, width = pixels.shape[:2]
        fraction = self.config.crop_fraction
        return ModelInput(model_input(pixels, self.config.image_size, fraction), view_in_image(width, height, fraction))

    def prepare_image(self, image: Any, name: str) -> "ModelInput":
        """Read and resize `image`. If that fails, raise a `UserError` that calls the image `name`."""
        from cbm_core.images.viewing import UnusableImage

        try:
            return self.resize_image(self.read_image(image))
        except (UnusableImage, OSError, ValueError) as error:
            raise UserError(f"{name} cannot be read: {error}.") from None

    def save(self, folder: Location) -> None:
        """Write the weights and the card to `folder`. The card is written last, so it marks a finished model."""
        encoder = self.predictor.encoder
        tensors = self.predictor.state_dict() | as_tensors(self.familiarity, self.track_record)
        save_tensors(folder / "model.safetensors", tensors)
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
        if plugins := [plugin for plugin in self.config.plugins() if plugin.kind in ("method", "backbone")]:
            card["plugins"] = [{key: getattr(plugin, key) for key in PLUGIN_KEYS} for plugin in plugins]
        save_names(self.schema, folder)
        write_json(folder / "model.json", card)


class ModelCard(NamedTuple):
    """What a model.json says. `SavedModel` explains the fields."""

    schema: Schema
    config: RunConfig
    epoch: int
    architecture: Architecture | None
    image_reading: ImageReading
    bit_depth: int | None


def load_model(run: PathLike) -> SavedModel:
    """Open a finished run's model on the CPU, in evaluation mode. No pretrained weights are downloaded.

    Args:
        run: A finished run's folder, a sweep's folder for its winner, or an MLflow address such as models:/birds/1.

    Returns:
        The model. Call it with images to predict.

    Raises:
        UserError: If the run is unfinished or damaged, or needs a plug-in that is not loaded.
    """
    run = find_run(run)
    card = read_card(run)
    predictor = create_method(card.config, card.schema, fetch_weights=False, architecture=card.architecture).predictor
    try:
        weights, familiarity, track_record = split_tensors(load_tensors(to_location(run) / "model.safetensors"))
        predictor.load_state_dict(weights)
    except Damaged as damage:
        raise Damaged(f"{damage} {REMEDY_FOR_DAMAGE}") from None
    except RuntimeError as error:  # as after a change to a plug-in's layers
        raise UserError(f"The weights in {run} do not fit the model that its config builds: {error}") from None
    return SavedModel(
        predictor.eval(),
        card.schema,
        card.config,
        card.epoch,
        card.image_reading,
        card.bit_depth,
        to_location(run),
        familiarity,
        track_record,
    )


def read_card(run: PathLike) -> ModelCard:
    """Read the model.json of a finished `run`, without its weights, and check that its plug-ins are loaded."""
    folder = to_location(find_run(run))
    if not (folder / "model.json").is_file():
        if (folder / "run.json").is_file():
            raise UserError(f"The run in {run} is not finished. Its `cbm train` command resumes it.")
        if re.fullmatch(r"[0-9a-f]{32}", str(run)):
            raise UserError(f"{run} looks like the id of an MLflow run. Its model's address is runs:/{run}/model.")
        reason = "there is no model.json" if folder.exists() else "there is no such folder"
        raise UserError(f"{run} holds no trained model: {reason}.")
    card = read_versioned_json(folder / "model.json", MODEL_VERSION)
    plugins = [{key: plugin[key] for key in PLUGIN_KEYS} for plugin in card.get("plugins", ())]
    if missing := [plugin for plugin in plugins if not find_plugin(plugin["kind"], plugin["name"])]:
        messages = [_missing_plugin_message(run, plugin) for plugin in missing]
        raise UserError("\n".join([*messages, *load_installed_plugins()]))
    for plugin in plugins:
        _warn_if_plugin_changed(folder, plugin)
    try:
        card = upgrade_model_card(card)
        return ModelCard(
            restore_names(Schema.model_validate(card["schema"]), folder),
            RunConfig.model_validate(card["config"]),
            card["epoch"],
            card.get("architecture"),
            card["preprocessing"]["image_reading"],
            card["preprocessing"]["bit_depth"],
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder / 'model.json'} is damaged, or from a later release: {error}") from None


def _missing_plugin_message(run: PathLike, plugin: dict[str, Any]) -> str:
    """Return the message that tells the user how to load a plug-in that a card names."""
    origin = plugin["origin"]
    if origin == "__main__":
        remedy = "It was defined in a notebook or a script. Run that code first, or put it in a file for --plugin."
    else:
        remedy = f"Pass --plugin {origin}, or in Python call cbm_core.load_plugin({origin!r})."
        if not origin.endswith(".py"):
            remedy += " Its package must be installed."
    return f"{run} needs the plug-in that defines the {plugin['kind']} {plugin['name']}. {remedy}"


def _warn_if_plugin_changed(run: Location, plugin: dict[str, Any]) -> None:
    """Warn if the loaded code of a plug-in differs from the code that a card recorded."""
    loaded = find_plugin(plugin["kind"], plugin["name"])
    if loaded and loaded.origin == plugin["origin"] and loaded.checksum != plugin["checksum"]:
        _warn_once(f"The code of the {plugin['kind']} {plugin['name']} has changed since {run} was trained.")


@cache
def _warn_once(text: str) -> None:
    """Give each warning only once, since a command may read a model's card several times."""
    warnings.warn(text, stacklevel=1)
