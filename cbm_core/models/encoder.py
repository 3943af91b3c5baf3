"""φ(x): the backbone, with the pixel and feature statistics that are saved together with its weights."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from cbm_core.config import BackboneConfig, Precision
from cbm_core.errors import UserError, suggest
from cbm_core.models.backbones import create_backbone
from cbm_core.models.norms import running_statistics, use_group_norm, use_sync_norm
from cbm_core.models.precision import autocast, resolved_precision
from cbm_core.models.transformers_backbone import Architecture
from cbm_core.storage.files import digest
from cbm_core.storage.tensor_files import Tensors, tensors_checksum


def unit_range(image: Tensor) -> Tensor:
    return image.float() / _white(image)


def _white(image: Tensor) -> int:
    """Integer pixels span their type's range, and floating-point ones 0 to 1."""
    return 1 if image.is_floating_point() else torch.iinfo(image.dtype).max


class Encoder(nn.Module):
    pixel_mean: Tensor
    pixel_std: Tensor
    feature_mean: Tensor
    feature_std: Tensor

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
        self.keeps_norm_statistics = False  # batch norm then trains its weights, but with its stored statistics
        self._synced = False
        backbone = create_backbone(config, image_size, fetch_weights, weights, architecture)
        self.architecture = backbone.architecture
        self.network, self.auxiliary_width = backbone.network, backbone.auxiliary_width
        if config.norm == "group":
            use_group_norm(self.network)
        self.backbone_width = self.width_at(image_size)
        self.width = config.dense or self.backbone_width
        self.dense = nn.Linear(self.backbone_width, self.width) if config.dense else None
        self.register_buffer("pixel_mean", torch.tensor(backbone.mean).view(3, 1, 1))
        self.register_buffer("pixel_std", torch.tensor(backbone.std).view(3, 1, 1))
        self.register_buffer("feature_mean", torch.zeros(self.backbone_width))
        self.register_buffer("feature_std", torch.ones(self.backbone_width))
        self._freeze(self._paths() if config.frozen else self._paths_before(config.train_from))

    @property
    def is_frozen(self) -> bool:
        return not any(p.requires_grad for p in self.network.parameters())

    def checksum(self, with_weights: bool = True) -> str | None:
        """Tells apart backbones of one name: by their weights, and by any adjustments to how they read an image."""
        weights = tensors_checksum(self.network.state_dict()) if with_weights else None
        adjustments = (self.architecture or {}).get("adjustments")
        return digest([weights, adjustments]) if adjustments else weights

    def freeze(self) -> None:
        self._freeze(self._paths())
        self.requires_grad_(False)

    def place(self, device: torch.device, precision: Precision, ranks: int) -> None:
        """Adapt to the hardware. The names and shapes of the weights stay as they are."""
        self.precision = resolved_precision(precision, device)
        if self.config.norm == "sync" and ranks > 1 and not self._synced:
            use_sync_norm(self.network)
            self._synced = True
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for path in self._frozen_modules:  # their batch-norm statistics are frozen too
            self.network.get_submodule(path).training = False
        for module in self.network.modules() if self.keeps_norm_statistics else ():
            module.training &= not isinstance(module, BatchNorm)
        return self

    def forward(self, image: Tensor) -> Tensor:
        """Pixels, or the backbone's stored output for them, to φ."""
        features = image if image.ndim == 2 else self.backbone_output(image)
        features = (features - self.feature_mean) / self.feature_std
        return features if self.dense is None else self.dense(features).relu()

    def with_auxiliary(self, image: Tensor) -> tuple[Tensor, Tensor | None]:
        """The features, and those of the auxiliary tower if there is one."""
        if not self.auxiliary_width:
            return self(image), None
        features, auxiliary = self._run(image, auxiliary=True)
        return self(features), auxiliary

    def backbone_output(self, image: Tensor) -> Tensor:
        return self._run(image, auxiliary=False)[0]

    def _run(self, image: Tensor, auxiliary: bool) -> list[Tensor]:
        count = image.shape[0]
        if not count and not self._synced:  # many networks refuse an empty batch
            image = image.new_zeros(1, *image.shape[1:])
        scale = 1 / (_white(image) * self.pixel_std)
        pixels = torch.addcmul(-self.pixel_mean / self.pixel_std, image.float(), scale)
        if self.auxiliary_width:
            self.network.aux_logits = auxiliary  # type: ignore[assignment]
        with (
            running_statistics(self.network, when=count < 2 and not self._synced),
            # Only the backbone runs in 16 bits: heads and losses cost little and need the precision.
            autocast(image.device, self.precision),
        ):
            output = (self.compiled_network or self.network)(pixels.contiguous(memory_format=torch.channels_last))
        return [features[:count].float() for features in (output if auxiliary else [output])]

    def width_at(self, image_size: int, key: str = "image_size") -> int:
        """Of the backbone's output, which also shows that it takes images of this size. Before `place` only."""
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

    def _paths(self) -> list[str]:
        return [path for path, _ in self.network.named_modules()]

    def _paths_before(self, start: str | None) -> list[str]:
        paths = self._paths()
        if start is not None and start not in paths:
            blocks = [path for path in paths if path and path.count(".") <= start.count(".")]
            raise UserError(f"backbone.train_from: {self.config.name} has no {start!r}. {suggest(start, blocks)}")
        return paths[: paths.index(start or "")]

    def _freeze(self, paths: list[str]) -> None:
        self._frozen_modules = paths
        for path in paths:
            for parameter in self.network.get_submodule(path).parameters(recurse=False):
                parameter.requires_grad_(False)
        self.train()
