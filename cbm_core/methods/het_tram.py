"""Het-TRAM: TRAM with the heteroscedastic head on both outputs."""

from torch import nn

from cbm_core.methods.tram import Tram, TramConfig
from cbm_core.models.heteroscedastic import HeteroscedasticHead, NoiseConfig
from cbm_core.schema import Label


class HetTramConfig(TramConfig, NoiseConfig):
    pass


class HetTram(Tram[HetTramConfig]):
    Config = HetTramConfig
    needs_classes = True

    def create_head(self, width: int, label: Label) -> nn.Module:
        return HeteroscedasticHead(width, label, self.config)


METHOD = HetTram
