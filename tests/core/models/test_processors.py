"""A `transformers:` backbone gets what its own image processor gives. The models are tiny, with random weights."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import toy
from cbm_core import UserError, load_model
from cbm_core.config import BackboneConfig
from cbm_core.events import ignore_event
from cbm_core.models.encoder import Encoder
from cbm_core.models.processor_probing import probed_rule
from cbm_core.models.transformers_backbone import TransformersNetwork
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.worker.features import FeatureStage
from cbm_shards.format.dataset import Dataset

pytestmark = pytest.mark.full  # loading the models of transformers takes seconds

SIDE = 32
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT |= {"image_size": SIDE, "patch_size": 8, "initializer_range": 0.5}
MOBILE = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "num_attention_heads": 2, "initializer_range": 0.3}
EFFICIENT = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128, "initializer_range": 0.5}
NO_RESIZING = {"do_resize": False, "do_center_crop": False}
PIXELS = np.random.default_rng(0).integers(0, [120, 200, 256], (SIDE, SIDE, 3), np.uint8)
IMAGE = torch.from_numpy(PIXELS).permute(2, 0, 1)[None]


def saved(kind, folder):
    """Save a tiny model of this `kind` and its image processor to `folder`, as the hub has them. Return both."""
    family, settings, processor, options = {
        "vit": ("ViT", VIT, "ViT", {}),
        "mae": ("ViTMAE", VIT, "ViT", {}),
        "mobilevit": ("MobileViT", MOBILE, "MobileViT", {}),
        "efficientnet": ("EfficientNet", EFFICIENT, "EfficientNet", {"image_std": [0.48, 0.47, 0.46]}),
    }[kind]
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(getattr(transformers, f"{family}Config")(**settings)).eval()
    processor = getattr(transformers, f"{processor}ImageProcessor")(**NO_RESIZING, **options)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def encoder_of(folder, **options):
    return Encoder(BackboneConfig(name=f"transformers:{folder}"), SIDE, **options).eval()


def architecture_of_earlier_releases(architecture, processor):
    """Return the architecture as earlier releases stored it: with the processor's stated mean and std."""
    stated = (processor.image_mean, processor.image_std) if processor.do_normalize else ((0, 0, 0), (1, 1, 1))
    kept = {key: architecture[key] for key in ("config", "has_pooler")}
    return kept | {"mean": list(stated[0]), "std": list(stated[1])}


@pytest.mark.parametrize("kind", ["vit", "mae", "mobilevit", "efficientnet"])
def test_the_model_gets_its_processors_output_and_gives_the_same_features_each_time(kind, tmp_path):
    model, processor = saved(kind, tmp_path)
    expected = processor(Image.fromarray(PIXELS), return_tensors="pt").pixel_values
    encoder = encoder_of(tmp_path)
    seen = []
    hook = lambda module, arguments, keywords: seen.append(keywords["pixel_values"])  # noqa: E731
    encoder.network.model.register_forward_pre_hook(hook, with_kwargs=True)
    features = encoder(IMAGE)
    torch.testing.assert_close(seen[0], expected, atol=1e-5, rtol=1e-5)
    assert features.equal(encoder(IMAGE))
    model.config.mask_ratio = 0.0
    output = model(expected)
    wanted = output.last_hidden_state[:, 0] if kind == "mae" else output.pooler_output
    torch.testing.assert_close(features, wanted, atol=1e-3 * wanted.abs().max().item(), rtol=0)


@pytest.mark.parametrize(("kind", "differs"), [("vit", False), ("mobilevit", True)])
def test_stored_models_read_images_as_before_and_their_features_are_reused_only_if_right(kind, differs, data, tmp_path):
    model, processor = saved(kind, tmp_path / "hub")
    new = encoder_of(tmp_path / "hub")
    architecture = architecture_of_earlier_releases(new.architecture, processor)
    old = encoder_of(tmp_path / "hub", weights=new.network.state_dict(), architecture=architecture)
    mean, std = (torch.tensor(architecture[key])[:, None, None] for key in ("mean", "std"))
    wanted = model((IMAGE / 255 - mean) / std).pooler_output
    torch.testing.assert_close(old(IMAGE), wanted, atol=1e-3 * wanted.abs().max().item(), rtol=0)
    config = toy.config(settings={"image_size": SIDE})
    worker = Worker(Ranks(), 1, ignore_event)
    first, second = (
        FeatureStage(encoder, config, Dataset(data), "val", tmp_path, worker).stage.key for encoder in (old, new)
    )
    assert (first != second) == differs


def test_a_stage_that_was_trained_on_other_pixels_is_not_reused(data, tmp_path):
    """The weights are the same, and only the processor's second normalisation tells the two runs apart."""
    _, processor = saved("efficientnet", tmp_path / "hub")
    settings = {"backbone.name": f"transformers:{tmp_path / 'hub'}", "image_size": SIDE, "epochs": 1}
    config = toy.config(settings=settings | {"backbone.frozen": True})
    for include_top in (False, True):
        processor.include_top = include_top
        processor.save_pretrained(tmp_path / "hub")
        toy.train_here(config, data, tmp_path / f"run-{include_top}", store=tmp_path / "store")
    std = json.loads((tmp_path / "run-True/model.json").read_text())["preprocessing"]["std"]
    assert std == pytest.approx([0.48**2, 0.47**2, 0.46**2], abs=1e-5)
    assert load_model(tmp_path / "run-True")(PIXELS).probabilities.shape == (1, 3)


def test_a_processor_that_cannot_be_matched_is_refused():
    def with_gamma(image, return_tensors):
        return {"pixel_values": (torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 255) ** 2.2}

    with pytest.raises(UserError, match="does more than scale, shift and reorder"):
        probed_rule(with_gamma, "theirs")


def test_a_model_that_is_random_in_evaluation_is_refused(tmp_path, monkeypatch):
    saved("vit", tmp_path)
    forward = TransformersNetwork.forward
    monkeypatch.setattr(TransformersNetwork, "forward", lambda self, pixels: forward(self, pixels * torch.rand(1)))
    with pytest.raises(UserError, match="other features each time"):
        encoder_of(tmp_path)


def test_senn_trains_a_transformer(data, tmp_path):
    saved("vit", tmp_path / "hub")
    settings = {"backbone.name": f"transformers:{tmp_path / 'hub'}", "image_size": SIDE, "epochs": 1}
    toy.train_here(toy.config("senn", settings), data, tmp_path / "run")
    trained = toy.weights(tmp_path / "run")
    name = "model.embeddings.patch_embeddings.projection.weight"
    initial = encoder_of(tmp_path / "hub").network.state_dict()[name]
    assert not trained[f"relevance_encoder.network.{name}"].equal(initial)
