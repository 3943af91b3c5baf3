"""The method `het-tram`."""

from torch import nn

from cbm_core.methods.tram import Tram, TramConfig
from cbm_core.models.heteroscedastic import HeteroscedasticHead, NoiseConfig
from cbm_core.schema import Label


class HetTramConfig(TramConfig, NoiseConfig):
    """The keys of `het-tram`: those of `tram`, and those of the heteroscedastic head."""


class HetTram(Tram[HetTramConfig]):
    """TRAM with a heteroscedastic output layer in both the tower and the head."""

    Config = HetTramConfig
    needs_classes = True

    def create_head(self, width: int, label: Label) -> nn.Module:
        """Return a heteroscedastic output layer for `width` inputs."""
        return HeteroscedasticHead(width, label, self.config)


METHOD = HetTram
