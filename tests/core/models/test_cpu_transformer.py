"""The fast pass through a frozen vision transformer gives what timm's own does."""

import pytest
import torch

from cbm_core.config import BackboneConfig
from cbm_core.models import cpu_transformer
from cbm_core.models.encoder import Encoder


def frozen_encoder(name, size):
    torch.manual_seed(0)
    encoder = Encoder(BackboneConfig(name=name, pretrained=False, frozen=True), size).eval()
    for key, weight in encoder.named_parameters():
        if key.endswith(("gamma", "bias")):  # these start near 0, where a mistake would not show
            weight.normal_(0, 0.3)
    return encoder


@pytest.mark.parametrize(
    ("name", "size", "is_fast"),
    [
        ("vit_small_patch14_reg4_dinov2", 28, True),
        ("test_vit", 32, True),
        ("test_vit2", 32, False),  # it pools all tokens
    ],
)
def test_it_gives_timms_features(name, size, is_fast):
    encoder, pixels = frozen_encoder(name, size), torch.rand(3, 3, size, size)
    plain = encoder(pixels)  # with gradients switched on, timm's own code runs
    with torch.no_grad():
        torch.testing.assert_close(encoder(pixels), plain, atol=1e-4, rtol=1e-4)
        assert encoder(pixels[:0]).shape == (0, encoder.width)
    assert (encoder.network in cpu_transformer._packed) == is_fast


def test_it_follows_new_weights_and_lets_hooks_see_the_blocks():
    encoder, pixels = frozen_encoder("test_vit", 32), torch.rand(2, 3, 32, 32)
    seen = []
    with torch.no_grad():
        before = encoder(pixels)
        encoder.load_state_dict(
            {key: 2 * value if "fc1" in key else value for key, value in encoder.state_dict().items()}
        )
        after = encoder(pixels)
        encoder.network.blocks[0].register_forward_hook(lambda *call: seen.append(call))
        torch.testing.assert_close(after, encoder(pixels), atol=1e-4, rtol=1e-4)
    assert len(seen) == 1
    assert not torch.allclose(before, after, atol=1e-3)
