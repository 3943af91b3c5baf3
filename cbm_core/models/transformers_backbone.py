"""A vision model of the `transformers` library, or the image half of a vision-language one, as a backbone."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cbm_core.errors import UserError, some
from cbm_core.storage.tensor_files import Tensors

Architecture = dict[str, Any]


class TransformersNetwork(nn.Module):
    def __init__(self, architecture: Architecture, image_size: int) -> None:
        super().__init__()
        transformers = library()
        config = transformers.AutoConfig.for_model(**architecture["config"])
        self.model = transformers.AutoModel.from_config(config, trust_remote_code=False).float()
        if not architecture["has_pooler"]:
            self.model.pooler = None
        resizes = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}
        self._freeze_unused(image_size)

    def forward(self, pixels: Tensor) -> Tensor:
        """The model's own pooled output, or else its class token, or else the mean of its feature map."""
        output = self.model(pixel_values=pixels, **self.options)
        features: Tensor | None = getattr(output, "pooler_output", None)
        if features is not None:
            return features.flatten(1)
        hidden: Tensor = output.last_hidden_state
        return hidden.mean((2, 3)) if hidden.ndim == 4 else hidden[:, 0]

    @torch.enable_grad()
    def _freeze_unused(self, image_size: int) -> None:
        """Such as a mask token. DDP would wait for their gradients."""
        parameters = list(self.requires_grad_().parameters())
        total = self.eval()(torch.zeros(1, 3, image_size, image_size)).sum()
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(total, parameters, allow_unused=True), strict=True
        ):
            parameter.requires_grad_(gradient is not None)


@contextmanager
def quietly() -> Iterator[None]:
    """The library would list every weight that we leave out on purpose."""
    logging = library().logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


@quietly()
def download(repository: str) -> tuple[Architecture, Tensors]:
    """From a hub's name or a folder. Code that comes with a model is never run."""
    transformers = library()
    config = transformers.AutoConfig.from_pretrained(repository, trust_remote_code=False)
    config = getattr(config, "vision_config", config)
    with torch.random.fork_rng(devices=[]):  # the heads then start alike, whether or not there was a download
        model, loading = transformers.AutoModel.from_pretrained(
            repository, config=config, output_loading_info=True, trust_remote_code=False
        )
    if model.main_input_name != "pixel_values":
        raise UserError(f"{repository} is a {config.model_type} model, which does not take images.")
    if missing := [key for key in loading["missing_keys"] if not key.startswith("pooler.")]:
        raise UserError(f"{repository} has no weights for {some(missing, 3)}.")
    if loading["missing_keys"]:  # a classifier's checkpoint has no trained pooler
        model.pooler = None
    processor = transformers.AutoImageProcessor.from_pretrained(repository, trust_remote_code=False)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ((0, 0, 0), (1, 1, 1))
    own = {
        key: value for key, value in config.to_dict().items() if key not in ("id2label", "label2id", "_name_or_path")
    }
    architecture = {"config": own, "has_pooler": not loading["missing_keys"], "mean": list(mean), "std": list(std)}
    return architecture, {f"model.{name}": tensor for name, tensor in model.state_dict().items()}


def library() -> Any:
    try:
        import transformers
    except ImportError:
        raise UserError("That needs the library transformers: pip install transformers sentencepiece") from None
    return transformers
