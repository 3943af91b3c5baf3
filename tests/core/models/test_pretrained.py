"""Pretrained weights from the stage store give the same model as a download."""

import pytest
import timm
import torch
import torchvision

import toy
from cbm_core.models.pretrained import store_pretrained_weights
from cbm_core.saved.model import create_method
from cbm_shards.format.dataset import Dataset
from cbm_shards.relabel.annotator_models import LabellingModel, ModelSource, check_models, stage_model_weights


def no_route(*arguments, **options):
    raise ConnectionError


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:auxiliary heads")
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "torchvision/googlenet"])
def test_a_worker_needs_no_hub(data, tmp_path, monkeypatch, name):
    if name.startswith("torchvision/"):  # its downloads cannot be reached, so random weights stand in for them
        drawn = torchvision.models.googlenet(init_weights=False).state_dict()
        monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: drawn)
    config = toy.config("joint", {"backbone.name": name, "image_size": 64})
    schema = Dataset(data).schema
    downloaded = create_method(config, schema).eval()
    store_pretrained_weights(config, tmp_path)

    monkeypatch.setattr(timm.models._builder, "load_pretrained", no_route)
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", no_route)
    staged = create_method(config, schema, store=tmp_path).eval()
    image = torch.rand(2, 3, 64, 64)
    torch.testing.assert_close(staged.state_dict(), downloaded.state_dict(), atol=0, rtol=0)
    assert torch.equal(staged.predictor(image).label, downloaded.predictor(image).label)


@pytest.mark.full
def test_a_relabelling_worker_needs_no_hub(tmp_path, monkeypatch):
    classes = [str(number) for number in range(1000)]
    (card,) = check_models([ModelSource("resnet18.a1_in1k")], classes, lambda _: None)
    downloaded = LabellingModel(card.source, classes)
    staged = stage_model_weights(tmp_path, card, classes)
    monkeypatch.setattr(timm.models._builder, "load_pretrained", no_route)
    views = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    assert torch.equal(LabellingModel(staged.source, classes)(views), downloaded(views))
