from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from cbm_core.config import BackboneConfig
from cbm_core.models import cpu_convolution
from cbm_core.models.cpu_convolution import IndependentThreads
from cbm_core.models.encoder import Encoder
from cbm_distributed.worker.torch_settings import torch_threads


def gradients(layer, images, with_penalty=False):
    images = images.clone().requires_grad_()
    loss = layer(images).relu_().square().sum()
    if with_penalty:
        loss = torch.autograd.grad(loss, images, create_graph=True)[0].square().sum()
    return torch.autograd.grad(loss, [images, *layer.parameters()])


@pytest.mark.parametrize("count", [1, 7])
@pytest.mark.parametrize("with_penalty", [False, True])
@pytest.mark.parametrize("options", [{"stride": 2, "padding": 1}, {"groups": 4, "dilation": 2, "bias": False}])
def test_the_gradients_are_those_of_float64_within_rounding(count, with_penalty, options):
    torch.manual_seed(0)
    layer = nn.Conv2d(8, 16, 3, **options)
    images = torch.randn(count, 12, 12, 8).permute(0, 3, 1, 2)
    with torch_threads(3), torch.autocast("cpu"), IndependentThreads():
        found = gradients(layer, images, with_penalty)
    for ours, exact in zip(found, gradients(layer.double(), images.double(), with_penalty), strict=True):
        assert ours.dist(exact) < 0.05 * exact.norm()


def test_a_backbone_trains_on_threads_that_share_no_kernel_and_other_threads_keep_their_number(monkeypatch):
    encoder = Encoder(BackboneConfig(name="small-cnn", pretrained=False), 16)
    encoder.place(torch.device("cpu"), "bf16", 1)
    backward, threads = torch.ops.aten.convolution_backward, []

    def watched_backward(*arguments):
        if arguments[-1][1]:  # the weight's gradient
            threads.append(torch.get_num_threads())
        return backward(*arguments)

    monkeypatch.setattr(cpu_convolution.torch.ops.aten, "convolution_backward", watched_backward)
    with torch_threads(2):
        encoder(torch.rand(4, 3, 16, 16)).sum().backward()
        with ThreadPoolExecutor(1) as another:
            assert another.submit(torch.get_num_threads).result() == 2
    assert threads == [1] * 6  # three layers, in two parts each
