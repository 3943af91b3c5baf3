"""Backbones from `transformers:` and `hf-hub:`, against those libraries' own outputs."""

import shutil
from functools import partial

import pytest
import timm
import torch

import toy
from cbm_core import UserError, load_model
from cbm_core.models.pretrained import store_pretrained_weights
from cbm_core.saved.model import create_method
from cbm_distributed.worker.training import train_run
from cbm_shards.format.dataset import Dataset
from local_ranks import on_ranks

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = {**TINY, "image_size": 16, "patch_size": 8}


def features(data, name, image, **options):
    config = toy.config(settings={"backbone.name": name, "image_size": image.shape[-1]})
    return create_method(config, Dataset(data).schema, **options).predictor.encoder.eval()(image)


@pytest.fixture(params=["vit", "clip", "dinov2"])
def saved(request, tmp_path):
    """A folder as `save_pretrained` writes it, and the features that its model gives."""
    import transformers

    model, features_of = {
        "vit": lambda: (
            transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),
            lambda model, x: model.vit(x).last_hidden_state[:, 0],
        ),
        "clip": lambda: (
            transformers.CLIPModel(transformers.CLIPConfig(text_config=TINY, vision_config=VISION)),
            lambda model, x: model.vision_model(x).pooler_output,
        ),
        "dinov2": lambda: (
            transformers.Dinov2Model(transformers.Dinov2Config(**VISION)),
            lambda model, x: model(x).pooler_output,
        ),
    }[request.param]()
    model.save_pretrained(tmp_path / "hub")
    transformers.ViTImageProcessor(image_mean=[0.4] * 3, image_std=[0.2] * 3).save_pretrained(tmp_path / "hub")
    return f"transformers:{tmp_path / 'hub'}", lambda image: features_of(model.eval(), (image - 0.4) / 0.2)


@pytest.mark.full
def test_a_transformers_model_gives_its_own_features_and_later_needs_no_hub(saved, data, tmp_path):
    name, expected = saved
    image = torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(features(data, name, image), expected(image), atol=1e-4, rtol=1e-4)
    config = toy.config(settings={"backbone.name": name, "epochs": 1})
    store_pretrained_weights(config, tmp_path / "store")
    downloaded = create_method(config, Dataset(data).schema).state_dict()
    shutil.rmtree(tmp_path / "hub")
    staged = create_method(config, Dataset(data).schema, store=tmp_path / "store").state_dict()
    torch.testing.assert_close(staged, downloaded, atol=0, rtol=0)
    first, second = on_ranks(2, partial(train_run, config, data, tmp_path / "run", tmp_path / "store"))
    assert first == second
    assert load_model(tmp_path / "run")(image).probabilities.shape == (2, 3)


@pytest.mark.full
def test_a_timm_model_on_the_hub_is_timms_own_and_later_needs_no_hub(data, tmp_path, monkeypatch):
    name = "hf-hub:timm/resnet18.a1_in1k"
    image = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(features(data, name, image), features(data, "resnet18.a1_in1k", image), atol=0, rtol=0)
    toy.train_here(toy.config(settings={"backbone.name": name, "backbone.frozen": True, "epochs": 1}), data, tmp_path)
    monkeypatch.delattr(timm.models._hub, "download_from_hf")
    assert len(load_model(tmp_path)(image).labels) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dinov2", "have it in their names: vit_small_patch14_dinov2.lvd142m"),
        ("facebook/dinov2-small", "Did you mean transformers:facebook/dinov2-small, or"),
        ("timm/resnet18.a1_in1k", "Did you mean hf-hub:timm/resnet18.a1_in1k"),
        ("transformers:timm/resnet18.a1_in1k", "Name it hf-hub:"),
        ("resnet18.a1", "Did you mean 'resnet18.a1_in1k'"),
        ("resnt18", "Did you mean 'resnet18'"),
    ],
)
def test_a_near_miss_suggests_real_names(data, name, message):
    with pytest.raises(UserError, match=message):
        features(data, name, torch.rand(1, 3, 16, 16))
