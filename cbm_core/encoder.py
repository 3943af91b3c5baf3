"""φ(x): from stored pixels to features, with everything that must travel with the weights."""

from typing import Self

import torch
from torch import Tensor, nn

from cbm_core.backbones import create_backbone
from cbm_core.config import BackboneConfig, Precision
from cbm_core.errors import UserError, suggest
from cbm_core.norms import BatchNorm, use_group_norm, use_sync_norm


class Encoder(nn.Module):
    pixel_mean: Tensor
    pixel_std: Tensor
    feature_mean: Tensor
    feature_std: Tensor

    def __init__(self, config: BackboneConfig, image_size: int, fetch_weights: bool = True) -> None:
        super().__init__()
        self.config = config
        self.bf16 = False
        self._synced = False
        backbone = create_backbone(config.name, config.pretrained and fetch_weights, image_size)
        self.network = backbone.network
        if config.norm == "group":
            use_group_norm(self.network)
        self.width = self._measure_width(image_size)
        self.register_buffer("pixel_mean", torch.tensor(backbone.mean).view(3, 1, 1))
        self.register_buffer("pixel_std", torch.tensor(backbone.std).view(3, 1, 1))
        self.register_buffer("feature_mean", torch.zeros(self.width))
        self.register_buffer("feature_std", torch.ones(self.width))
        self._frozen_modules = self._freeze()
        self.train()

    def place(self, device: torch.device, precision: Precision, ranks: int) -> None:
        """Adapt to the hardware. The names and shapes of the weights stay as they are."""
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.bf16 = precision == "bf16" or (precision == "auto" and has_bf16)
        if self.config.norm == "sync" and ranks > 1 and not self._synced:
            use_sync_norm(self.network, device)
            self._synced = True
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for path in self._frozen_modules:  # their batch-norm statistics are frozen too
            self.network.get_submodule(path).training = False
        return self

    def forward(self, image: Tensor) -> Tensor:
        """Pixels, or the backbone's stored output for them, to standardised features."""
        features = image if image.ndim == 2 else self.backbone_output(image)
        return (features - self.feature_mean) / self.feature_std

    def backbone_output(self, image: Tensor) -> Tensor:
        """Integer pixels span their type's range, and floating-point ones 0 to 1."""
        if image.shape[0] >= 2 or self._synced:
            return self._run(image)
        # One image has no batch statistics, and many networks refuse none at all.
        norms = [module for module in self.network.modules() if isinstance(module, BatchNorm) and module.training]
        for norm in norms:
            norm.training = False
        features = self._run(image if len(image) else image.new_zeros(1, *image.shape[1:]))
        for norm in norms:
            norm.training = True
        return features[: len(image)]

    def _run(self, image: Tensor) -> Tensor:
        white = 1 if image.is_floating_point() else torch.iinfo(image.dtype).max
        scale = 1 / (white * self.pixel_std)
        pixels = torch.addcmul(-self.pixel_mean / self.pixel_std, image.float(), scale)
        # Only the backbone runs in bf16: heads and losses cost little and need the precision.
        with torch.autocast(image.device.type, torch.bfloat16, enabled=self.bf16):
            features: Tensor = self.network(pixels.contiguous(memory_format=torch.channels_last))
        return features.float()

    def _measure_width(self, image_size: int) -> int:
        try:
            with torch.no_grad():
                output = self.network.eval()(torch.zeros(1, 3, image_size, image_size))
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"{self.config.name} does not take image_size={image_size}: {error}") from None
        if output.ndim != 2:
            raise UserError(f"{self.config.name} gives a feature map, not one pooled vector per image.")
        return int(output.shape[1])

    def _freeze(self) -> list[str]:
        """Freeze all modules, or those before `train_from`, and return their paths."""
        paths = [path for path, _ in self.network.named_modules()]
        start = self.config.train_from
        if start is not None and start not in paths:
            blocks = [path for path in paths if path and path.count(".") <= start.count(".")]
            raise UserError(f"backbone.train_from: {self.config.name} has no {start!r}. {suggest(start, blocks)}")
        frozen = paths if self.config.frozen else paths[: paths.index(start or "")]
        for path in frozen:
            for parameter in self.network.get_submodule(path).parameters(recurse=False):
                parameter.requires_grad_(False)
        return frozen
