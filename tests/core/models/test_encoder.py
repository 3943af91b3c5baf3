"""The encoder with each family of backbones, partly frozen, and with group norm."""

import pytest
import torch

from cbm_core import UserError
from cbm_core.config import BackboneConfig
from cbm_core.models.encoder import Encoder
from cbm_core.models.norms import BatchNorm
from cbm_core.models.precision import cpu_has_bf16


def encoder(name="small-cnn", size=32, **settings):
    return Encoder(BackboneConfig(**{"name": name, "pretrained": False, **settings}), size)


def images(count, size=32):
    return torch.randint(256, (count, 3, size, size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "size", "width"),
    [
        ("small-cnn", 32, 64),
        ("resnet18.a1_in1k", 32, 512),
        ("mobilenetv3_small_050", 32, 1024),
        ("vit_tiny_patch16_224", 32, 192),
        ("torchvision/resnet18", 32, 512),
        pytest.param("torchvision/squeezenet1_1", 64, 512, marks=pytest.mark.full),
        pytest.param("torchvision/mobilenet_v3_small", 32, 1024, marks=pytest.mark.full),
        pytest.param("googlenet", 64, 1024, marks=pytest.mark.full),
    ],
)
def test_backbones_train_on_any_number_of_images(name, size, width):
    model = encoder(name, size)
    for count in (0, 1, 2):
        model.zero_grad()
        features = model(images(count, size))
        features.sum().backward()
        assert features.shape == (count, width)
        assert all(parameter.grad is not None for parameter in model.parameters())  # or DDP would hang


def test_pixels_are_normalised_alike_at_any_depth():
    model = encoder().eval()
    pixels = images(2)
    expected = model.network((pixels / 255 - 0.5) / 0.25)
    for same in (pixels, (pixels.int() * 257).to(torch.uint16), pixels / 255):
        torch.testing.assert_close(model(same), expected)


def test_partly_frozen_layers_keep_their_weights_and_statistics():
    model = encoder("resnet18", train_from="layer2").train()
    trained = [
        module for module in model.modules() if isinstance(module, torch.nn.Conv2d) and module.weight.requires_grad
    ]
    assert sum(convolution.kernel_size == (3, 3) for convolution in trained) == 12
    model(images(4))
    assert not model.network.layer1[0].bn1.running_mean.any()
    assert model.network.layer2[0].bn1.running_mean.any()


def test_with_group_norm_an_image_does_not_depend_on_its_batch_and_fused_activations_stay():
    model = encoder("mobilenetv3_small_050", norm="group").train()
    assert not any(isinstance(module, BatchNorm) for module in model.modules())
    torch.testing.assert_close(model(images(4))[:2], model(images(4)[:2]), atol=1e-4, rtol=1e-3)
    assert model.network.bn1(torch.randn(2, 16, 8, 8)).min() >= -0.375  # the floor of hard swish


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "resnet81"}, "Unknown backbone 'resnet81'. Did you mean 'resnet"),
        ({"name": "resnet18.a9_in1k"}, "no weights named"),
        ({"train_from": "blok2"}, "Did you mean 'block2'"),
        ({"name": "torchvision/squeezenet1_1", "size": 8}, "does not take image_size=8"),
        ({"name": "resnet18.gluon_in1k", "pretrained": True}, "Could not load pretrained weights"),
    ],
)
def test_mistakes_are_named_and_never_become_random_weights(settings, message, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=message):
        encoder(**settings)


@pytest.mark.skipif(not cpu_has_bf16(), reason="only such a CPU trains in bf16 by default")
def test_a_strided_convolution_of_one_pixel_gets_a_gradient_only_at_its_centre():
    """At 16 px, the other weights of ResNet-18's last strided convolution meet only padding."""
    model = encoder("resnet18", 16)
    model.place(torch.device("cpu"), "fastest", 1)
    torch.nn.init.ones_(model.network.layer4[0].bn2.weight)  # timm starts a residual branch at zero
    torch.use_deterministic_algorithms(True)  # which fills uninitialised memory with NaN
    try:
        model(images(16, 16)).square().sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    gradient = model.network.layer4[0].conv1.weight.grad
    assert gradient.isfinite().all()
    assert gradient.count_nonzero() == gradient[..., 1, 1].count_nonzero() > 0
