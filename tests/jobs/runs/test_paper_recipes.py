"""Every recipe of the papers takes an optimizer step, on its real architecture and image size."""

import pytest
import torch

import toy
from cbm_core.methods import method_type
from cbm_core.ranks import Ranks
from cbm_core.saved.model import create_method, move_to_device
from cbm_core.training.optimization import train_size
from cbm_core.training.stepper import Stepper
from cbm_jobs.runs.recipe_files import load_config, recipe_names
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset

ARCHITECTURES = {
    "cub": ("InceptionV3", 299, 768),
    "oai": ("ResNet", 512, 0),
    "cifar10h": ("EfficientNet", 32, 0),
    "imagenet": ("ResNet", 224, 0),
}
RECIPES = [
    pytest.param(name, marks=[] if name in ("cifar10h/tram", "oai/joint") else [pytest.mark.full])
    for name in recipe_names()
    if "/" in name and name != "imagenet/fast"
]


@pytest.fixture(scope="module")
def data_sets(data, tmp_path_factory):
    rows = [{"image": f"{n}.png", "label": n % 4, "split": "train", "grade": n / 3} for n in range(8)]
    return {
        **dict.fromkeys(("cub", "cifar10h", "imagenet"), data),
        "oai": toy.packed(tmp_path_factory.mktemp("knees"), rows, split="split", concepts=["grade"], regression=True),
    }


@pytest.mark.parametrize("name", RECIPES)
def test_a_step_reaches_every_trained_parameter_and_no_other(data_sets, name):
    paper = name.partition("/")[0]
    run = load_config(name, {"backbone.pretrained": False})
    kind, dataset = method_type(run.method.name), Dataset(data_sets[paper])
    config = kind.stage_config(run)
    parents = {role: create_method(parent, dataset.schema) for role, parent in kind.parents(run).items()}
    method = create_method(config, dataset.schema).train()
    method.prepare(dataset.samples("train").annotations, parents)
    if not any(parameter.requires_grad for parameter in method.parameters()):  # all its training is its parent's
        method = parents["tower"].train()
    move_to_device(method, config, Ranks())
    encoder = method.predictor.encoder
    assert (type(encoder.network).__name__, config.image_size, encoder.auxiliary_width) == ARCHITECTURES[paper]

    for module in method.modules():  # timm starts residual branches at zero, which hides them from a first step
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.ones_(module.weight)
    before = {key: parameter.clone() for key, parameter in method.named_parameters()}
    batch = next(iter(Loader(data_sets[paper], batch_size=2, image_size=config.image_size, augment=config.augment)))
    stepper = Stepper(method, config, Ranks())
    assert stepper.step(batch, 0, config.optimizer.lr)["loss"].isfinite()
    assert not stepper.non_finite
    stepped = {key for key, parameter in method.named_parameters() if parameter in stepper.optimizer.state}
    moved = {key for key, parameter in method.named_parameters() if not torch.equal(parameter, before[key])}
    assert moved <= stepped == stepper.parameters.keys()
    assert len(moved) > 0.9 * len(stepped)


def test_the_fast_recipe_trains_on_small_images_and_ends_on_larger_ones():
    config = load_config("imagenet/fast")
    sizes = [train_size(config, epoch * 2502, 2502) for epoch in range(config.epochs)]
    assert sizes == [160] * 32 + [192] * 8
    assert config.image_size == 256
    assert config.compile


def test_a_papers_methods_share_their_earlier_stages():
    runs = [load_config(name) for name in recipe_names() if "/" in name]
    parents = {parent for run in runs for parent in method_type(run.method.name).parents(run).values()}
    assert sorted(parent.method.name for parent in parents) == ["baseline"] * 2 + ["concepts"] * 2 + ["tower"] * 2
    assert all(parent in runs for parent in parents if parent.method.name != "tower")


@pytest.mark.parametrize("name", ["cub/sequential", "oai/joint", "cifar10h/distilled-tram", "imagenet/het-tram"])
def test_a_papers_recipe_scales_down(data, tmp_path, name):
    config = load_config(name, {**toy.SETTINGS, "backbone.train_from": None})
    assert toy.train_here(config, data, tmp_path)["test"]["count"] == 13
