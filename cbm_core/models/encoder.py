"""The encoder φ(x): a backbone, with the pixel and feature statistics that are saved together with its weights."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from cbm_core.config import BackboneConfig, Precision
from cbm_core.errors import UserError, suggest
from cbm_core.models.backbones import create_backbone
from cbm_core.models.cpu_convolution import IndependentThreads
from cbm_core.models.cpu_transformer import fast_pass, has_fast_pass
from cbm_core.models.norms import running_statistics, use_group_norm, use_sync_norm
from cbm_core.models.precision import TYPES, autocast, guard_single_pixel_convolutions, resolved_precision
from cbm_core.models.transformers_backbone import Architecture
from cbm_core.storage.files import json_digest
from cbm_core.storage.tensor_files import Tensors, tensors_checksum


def to_unit_range(image: Tensor) -> Tensor:
    """Return the pixels of `image` as floats from 0 to 1."""
    return image.float() / _white_level(image)


def _white_level(image: Tensor) -> int:
    """Return the value of white: the largest value of an integer type, or 1 for floating-point pixels."""
    return 1 if image.is_floating_point() else torch.iinfo(image.dtype).max


class Encoder(nn.Module):
    """Turns images into features φ: it normalises the pixels, runs the backbone, and applies any dense layer.

    The arguments are those of `create_backbone`.

    Attributes:
        network: The backbone.
        width: The length of φ.
        backbone_width: The length of the backbone's output. It differs from `width` if there is a dense layer.
        object_width: How many of the first numbers of the backbone's output describe the object as a whole. That is
            all of them, unless `backbone.parts` is set.
        gives_parts: Whether φ also has features for each part.
        auxiliary_width: The length of the auxiliary tower's output, or 0 if there is no tower.
        feature_mean: With `feature_std`, standardises the output of a frozen backbone. For a backbone that is trained
            from the start, they stay 0 and 1.
    """

    pixel_mean: Tensor
    pixel_std: Tensor
    feature_mean: Tensor
    feature_std: Tensor
    gives_parts = False

    def __init__(
        self,
        config: BackboneConfig,
        image_size: int,
        fetch_weights: bool = True,
        weights: Tensors | None = None,
        architecture: Architecture | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.precision: Precision = "fp32"
        self.compiled_network: Callable[[Tensor], Any] | None = None  # set during a compiled training step
        self.keeps_norm_statistics = False  # if set, batch norm uses its stored statistics in training too
        self._has_sync_norm = False
        backbone = create_backbone(config, image_size, fetch_weights, weights, architecture)
        self.architecture = backbone.architecture
        self.network = backbone.network
        self.auxiliary_width = backbone.auxiliary_width
        if config.norm == "group":
            use_group_norm(self.network)
        self.backbone_width = self.object_width = self.output_width_at(image_size)
        self.width = config.dense or self.backbone_width
        self.dense = nn.Linear(self.backbone_width, self.width) if config.dense else None
        self.register_buffer("pixel_mean", torch.tensor(backbone.mean).view(3, 1, 1))
        self.register_buffer("pixel_std", torch.tensor(backbone.std).view(3, 1, 1))
        self.register_buffer("feature_mean", torch.zeros(self.backbone_width))
        self.register_buffer("feature_std", torch.ones(self.backbone_width))
        self._freeze(self._module_paths() if config.frozen else self._module_paths_before(config.train_from))

    @property
    def is_frozen(self) -> bool:
        """Whether none of the backbone's weights are trained. The dense layer does not count."""
        return not any(p.requires_grad for p in self.network.parameters())

    def checksum(self, with_weights: bool = True) -> str | None:
        """Return a checksum that tells apart backbones of the same name, or None if there is nothing to tell.

        It covers any adjustments to how the backbone reads an image, and its weights if `with_weights`.
        """
        weights = tensors_checksum(self.network.state_dict()) if with_weights else None
        adjustments = (self.architecture or {}).get("adjustments")
        return json_digest([weights, adjustments]) if adjustments else weights

    def freeze(self) -> None:
        """Stop training the whole encoder, including the dense layer and the batch-norm statistics."""
        self._freeze(self._module_paths())
        self.requires_grad_(False)

    def place(self, device: torch.device, precision: Precision, ranks: int) -> None:
        """Move the encoder to its device, and prepare it to compute there. The weights keep their names and shapes.

        Args:
            device: The device to compute on.
            precision: The config key `precision`.
            ranks: The number of workers. With more than one, `backbone.norm=sync` takes effect.
        """
        self.precision = resolved_precision(precision, device)
        if self.precision == "bf16" and device.type == "cpu":
            guard_single_pixel_convolutions(self.network)
        if self.config.norm == "sync" and ranks > 1 and not self._has_sync_norm:
            use_sync_norm(self.network)
            self._has_sync_norm = True
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def train(self, mode: bool = True) -> Self:
        """Set training mode as `nn.Module.train` does, but leave the frozen modules in evaluation mode."""
        super().train(mode)
        for path in self._frozen_modules:  # their batch-norm statistics are frozen too
            self.network.get_submodule(path).training = False
        if self.keeps_norm_statistics:
            for module in self.network.modules():
                if isinstance(module, BatchNorm):
                    module.training = False
        return self

    def forward(self, image: Tensor) -> Tensor:
        """Return the (B, width) features φ of `image`: (B, 3, H, W) pixels, or (B, D) stored `backbone_output`."""
        features = image if image.ndim == 2 else self.backbone_output(image)
        features = (features - self.feature_mean) / self.feature_std
        return features if self.dense is None else self.dense(features).relu()

    def with_auxiliary(self, image: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the features φ of `image`, and the auxiliary tower's features or None if there is no tower."""
        if not self.auxiliary_width:
            return self(image), None
        features, auxiliary = self._run_backbone(image, auxiliary=True)
        return self(features), auxiliary

    def backbone_output(self, image: Tensor) -> Tensor:
        """Return the backbone's (B, D) output for (B, 3, H, W) pixels, before standardising and the dense layer."""
        return self._run_backbone(image, auxiliary=False)[0]

    def normalised(self, image: Tensor) -> Tensor:
        """Return (B, 3, H, W) pixels with the mean and the standard deviation that the backbone expects."""
        scale = 1 / (_white_level(image) * self.pixel_std)
        return torch.addcmul(-self.pixel_mean / self.pixel_std, image.float(), scale)

    def _run_backbone(self, image: Tensor, auxiliary: bool) -> list[Tensor]:
        """Normalise the pixels and run the backbone. Return its output, and the tower's too if `auxiliary`."""
        count = image.shape[0]
        if not count and not self._has_sync_norm:  # many networks refuse an empty batch
            image = image.new_zeros(1, *image.shape[1:])
        pixels = self.normalised(image)
        if self.precision != "fp16" and has_fast_pass(self.network, pixels) and self.is_frozen:
            return [fast_pass(self.network, pixels, TYPES[self.precision])[:count]]
        if self.auxiliary_width:
            self.network.aux_logits = auxiliary  # type: ignore[assignment]
        with (
            running_statistics(self.network, when=count < 2 and not self._has_sync_norm),
            # Only the backbone runs in 16 bits: heads and losses cost little and need the precision.
            autocast(image.device, self.precision),
            IndependentThreads() if self._trains_in_bf16_on_cpu_threads(pixels) else nullcontext(),
        ):
            output = (self.compiled_network or self.network)(pixels.contiguous(memory_format=torch.channels_last))
        return [features[:count].float() for features in (output if auxiliary else [output])]

    def _trains_in_bf16_on_cpu_threads(self, pixels: Tensor) -> bool:
        """Return whether this pass over `pixels` is in an uncompiled bf16 training step, on several CPU threads."""
        if self.compiled_network or torch.compiler.is_compiling():
            return False
        return self.precision == "bf16" and pixels.is_cpu and torch.is_grad_enabled() and torch.get_num_threads() > 1

    def output_width_at(self, image_size: int, key: str = "image_size") -> int:
        """Return the length of the backbone's output for images of `image_size`, by running it on a blank image.

        Raises UserError, which names the config `key`, if the backbone does not take that size. Call this only before
        `place`.
        """
        try:
            with torch.no_grad():
                output = self.network.eval()(torch.zeros(1, 3, image_size, image_size))
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"{self.config.name} does not take {key}={image_size}: {error}") from None
        output = output[0] if self.auxiliary_width else output
        if not isinstance(output, Tensor):
            raise UserError(f"{self.config.name} returns a {type(output).__name__}, not one vector per image.")
        if output.ndim != 2:
            raise UserError(f"{self.config.name} gives a feature map, not one pooled vector per image.")
        return int(output.shape[1])

    def _module_paths(self) -> list[str]:
        return [path for path, _ in self.network.named_modules()]

    def _module_paths_before(self, start: str | None) -> list[str]:
        """Return the dotted paths of the backbone's modules that are defined before `start`. None gives no paths."""
        paths = self._module_paths()
        if start is not None and start not in paths:
            blocks = [path for path in paths if path and path.count(".") <= start.count(".")]
            raise UserError(f"backbone.train_from: {self.config.name} has no {start!r}. {suggest(start, blocks)}")
        return paths[: paths.index(start or "")]

    def _freeze(self, paths: list[str]) -> None:
        """Make the backbone's modules at these dotted `paths` the frozen ones."""
        self._frozen_modules = paths
        for path in paths:
            for parameter in self.network.get_submodule(path).parameters(recurse=False):
                parameter.requires_grad_(False)
        self.train()
