"""Parsing and checking a config, and the learning-rate schedules."""

import pytest

import toy
from cbm_core import UserError
from cbm_core.config import RunConfig
from cbm_core.config_parsing import build_config, parse_overrides, parse_yaml
from cbm_core.methods import method_type
from cbm_core.plugins.registry import built_in_methods
from cbm_core.schema import Record
from cbm_core.training.optimization import learning_rate


def parsed(*assignments):
    return build_config({"method": {"name": "joint"}}, parse_overrides(assignments))


def test_overrides_are_typed_and_win_over_the_recipe():
    config = build_config(
        {"method": {"name": "joint", "concept_weight": 1}, "optimizer": {"name": "sgd", "lr": 1}},
        parse_overrides(["optimizer.lr=1e-2", "augment=none", "method.hidden=[50,50]", "backbone.frozen=true"]),
    )
    assert config.optimizer.name == "sgd"
    assert config.optimizer.lr == 0.01
    assert config.augment == "none"
    assert config.method.concept_weight == 1
    assert config.method.hidden == (50, 50)
    assert config.backbone.frozen is True


def test_every_key_and_every_method_has_a_description_for_the_manual():
    methods = [method_type(name) for name in built_in_methods()]
    sections = [type(value) for _, value in parsed() if isinstance(value, Record)]
    for config_type in [RunConfig, *sections, *(method.Config for method in methods)]:
        for key, field in config_type.model_fields.items():
            assert field.description, f"{config_type.__name__}.{key}"
    assert all(method.__doc__ for method in methods)


def test_defaults_follow_other_keys():
    assert parsed().backbone.pretrained
    assert not parsed("backbone.name=small-cnn").backbone.pretrained
    assert parsed("crop_fraction=centre").crop_fraction == 1
    assert parsed("crop_fraction=centre", "augment=crop-flip").crop_fraction == 0.875
    assert parsed().optimizer.weight_decay == 0.01
    assert parsed("optimizer.name=sgd").optimizer.weight_decay == 0


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("epoch=3", "Did you mean 'epochs'"),
        ("lr=0.1", "Did you mean 'optimizer.lr'"),
        ("optimiser.lr=0.1", "Did you mean 'optimizer.lr'"),
        ("backbone.frozn=true", "Did you mean 'backbone.frozen'"),
        ("method.concept_wieght=1", "Did you mean 'concept_weight'"),
        ("method.name=jiont", "Did you mean 'joint'"),
        ("backbone=resnet50", "Did you mean backbone.name=resnet50"),
        ("subset=0.5", "Set subset.fraction or subset.per_class"),
        ("epochs=0", "epochs=0: .*greater than 0"),
        ("optimizer.lr=nan", "finite"),
        ("augment=strong", "Unknown augmentation 'strong'.*crop-flip"),
        ("schedule.name=step", "schedule.every"),
        ("epochs=true", "valid integer"),
        ("patience=none", "write null"),
        ("method.hidden=128", "should be a list"),
        ("epochs", "KEY=VALUE"),
    ],
)
def test_mistakes_are_named(assignment, message):
    with pytest.raises(UserError, match=message):
        parsed(assignment)


def test_a_repeated_yaml_key_is_refused():
    with pytest.raises(UserError, match="'epochs' is set twice"):
        parse_yaml("epochs: 1\nseed: 2\nepochs: 3\n", "recipe.yaml")


def test_identity_has_the_methods_keys_and_not_the_operational_ones():
    assert parsed("log_every=1", "checkpoint_seconds=5").identity() == parsed().identity()
    assert parsed("method.concept_weight=3").identity()["method.concept_weight"] == 3


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"name": "constant"}, {0: 1, 39: 1}),
        ({"name": "cosine"}, {0: 1, 10: 0.8535534, 20: 0.5}),
        ({"name": "cosine", "warmup_epochs": 2, "min_lr": 0.2}, {0: 0.05, 19: 1, 20: 1, 30: 0.6}),
        ({"name": "step", "every": 1, "min_lr": 0.005}, {9: 1, 10: 0.1, 20: 0.01, 30: 0.005}),
        ({"name": "step", "milestones": [1, 3], "factor": 0.5}, {9: 1, 10: 0.5, 29: 0.5, 30: 0.25}),
    ],
)
def test_schedules(schedule, expected):
    config = toy.config(settings={"epochs": 4, "optimizer.lr": 1, "schedule": schedule})
    assert {step: learning_rate(config, step, steps_per_epoch=10) for step in expected} == pytest.approx(expected)
