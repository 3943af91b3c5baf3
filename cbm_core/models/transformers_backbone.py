"""A vision model of the `transformers` library, or the image half of a vision-language one, as a backbone."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cbm_core.errors import UserError, short_list
from cbm_core.models.processor_probing import probed_rule, stated_rule
from cbm_core.storage.tensor_files import Tensors

Architecture = dict[str, Any]  # all that is needed to build a hub's network offline, as JSON values


class TransformersNetwork(nn.Module):
    """A `transformers` vision model that gives one vector for each image.

    It is built with random weights, from an `architecture` that `download` returned. It takes RGB pixels that are
    normalised with that architecture's `mean` and `std`.
    """

    channels: Tensor | None  # the order in which the model takes the colours, if its processor was adjusted

    def __init__(self, architecture: Architecture, image_size: int) -> None:
        super().__init__()
        transformers = import_transformers()
        config = transformers.AutoConfig.for_model(**architecture["config"])
        self.model = transformers.AutoModel.from_config(config, trust_remote_code=False).float()
        if not architecture["has_pooler"]:
            self.model.pooler = None
        resizes = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}
        adjustments = architecture.get("adjustments", {})
        channels = torch.tensor(adjustments["channels"]) if "channels" in adjustments else None
        self.register_buffer("channels", channels, persistent=False)
        self.is_unmasked = adjustments.get("unmasked", False)
        self._freeze_unused(image_size)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return (B, D) features: the model's pooled output, or else its class token or its feature map's mean."""
        options: dict[str, Any] = dict(self.options)
        if self.channels is not None:
            pixels = pixels.index_select(1, self.channels)
        if self.is_unmasked:  # the model sorts its patches by this noise, and would otherwise draw it at random
            side = self.model.config.patch_size
            patches = (pixels.shape[2] // side) * (pixels.shape[3] // side)
            options["noise"] = torch.arange(patches, device=pixels.device).float().expand(pixels.shape[0], -1)
        output = self.model(pixel_values=pixels, **options)
        features: Tensor | None = getattr(output, "pooler_output", None)
        if features is not None:
            return features.flatten(1)
        hidden: Tensor = output.last_hidden_state
        return hidden.mean((2, 3)) if hidden.ndim == 4 else hidden[:, 0]

    @torch.no_grad()
    def is_deterministic(self, image_size: int) -> bool:
        """Return whether an image of `image_size` gets the same features each time, in evaluation mode."""
        with torch.random.fork_rng(devices=[]):
            pixels = torch.rand(1, 3, image_size, image_size)
            before = torch.get_rng_state()
            features = self.eval()(pixels)
            return torch.get_rng_state().equal(before) or bool(features.equal(self(pixels)))

    @torch.enable_grad()
    def _freeze_unused(self, image_size: int) -> None:
        """Freeze the parameters that do not affect the output, such as a mask token. DDP would wait for them."""
        parameters = list(self.requires_grad_().parameters())
        total = self.eval()(torch.zeros(1, 3, image_size, image_size)).sum()
        gradients = torch.autograd.grad(total, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Within this block, let `transformers` log only errors. It would list every weight that we leave out."""
    logging = import_transformers().logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


@silence_transformers()
def download(repository: str) -> tuple[Architecture, Tensors]:
    """Load a pretrained vision model, or the image half of a vision-language model.

    Code that comes with a model is never run.

    Args:
        repository: The model's name on the Hugging Face hub, or its folder.

    Returns:
        The architecture to build a `TransformersNetwork` from, and that network's state dict.

    Raises:
        UserError: The model takes no images, lacks weights, or has an image processor that cannot be reproduced.
    """
    transformers = import_transformers()
    config = transformers.AutoConfig.from_pretrained(repository, trust_remote_code=False)
    config = getattr(config, "vision_config", config)
    with torch.random.fork_rng(devices=[]):  # so that a download does not change the heads' initial weights
        model, loading = transformers.AutoModel.from_pretrained(
            repository, config=config, output_loading_info=True, trust_remote_code=False
        )
    if model.main_input_name != "pixel_values":
        raise UserError(f"{repository} is a {config.model_type} model, which does not take images.")
    if missing := [key for key in loading["missing_keys"] if not key.startswith("pooler.")]:
        raise UserError(f"{repository} has no weights for {short_list(missing, 3)}.")
    if loading["missing_keys"]:  # a classifier's checkpoint has no trained pooler
        model.pooler = None
    processor = transformers.AutoImageProcessor.from_pretrained(repository, trust_remote_code=False)
    rule = probed_rule(processor, repository)
    left_out = ("id2label", "label2id", "_name_or_path")
    settings = {key: value for key, value in config.to_dict().items() if key not in left_out}
    architecture = {"config": settings, "has_pooler": not loading["missing_keys"], "mean": rule.mean, "std": rule.std}

    # How we depart from the model's config, and from its processor's stated mean and std. Stage keys include this.
    adjustments: dict[str, Any] = {} if rule == stated_rule(processor) else rule._asdict()
    if settings.get("mask_ratio") and "noise" in inspect.signature(model.forward).parameters:
        settings["mask_ratio"] = 0.0  # a masked autoencoder hides patches in evaluation too
        adjustments["unmasked"] = True
    if adjustments:
        architecture["adjustments"] = adjustments
    return architecture, {f"model.{name}": tensor for name, tensor in model.state_dict().items()}


def import_transformers() -> Any:
    """Import and return the optional library `transformers`. Raises UserError if it is not installed."""
    try:
        import transformers
    except ImportError:
        raise UserError("That needs the library transformers: pip install transformers sentencepiece") from None
    return transformers
