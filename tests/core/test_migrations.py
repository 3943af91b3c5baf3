"""What earlier releases stored keeps its meaning when a default changes. tests/formats/ opens their real files."""

import pytest

from cbm_core.config import flatten
from cbm_core.config_parsing import build_config
from cbm_core.migrations import upgrade_recipe, upgrade_run_record
from cbm_core.plugins.registry import built_in_methods
from cbm_core.storage.files import json_digest

FIRST_RELEASE = {
    "antialias": False,
    "augment": "crop-flip",
    "crop_fraction": 0.875,
    "fewest_val_images": 0,
    "head_fit": "steps",
    "head_schedule": "same",
    "head_start": "random",
    "precision": "auto",
}


def test_no_default_changes_without_a_migration():
    """If this fails, follow the steps at the top of migrations.py. A new key needs only the new digest here."""
    defaults = [flatten(build_config({"method.name": name}).model_dump(mode="json")) for name in built_in_methods()]
    assert json_digest(defaults) == "d9d95c5bda9a9253"


def test_a_stage_keeps_the_name_that_earlier_releases_gave_it():
    """Otherwise a run that was interrupted before an upgrade would not find its checkpoints."""
    settings = {"method": {"name": "tram", "tower_width": 8}, "epochs": 2, "optimizer.name": "sgd"}
    began_with = upgrade_run_record({"format_version": 1, "settings": {}})["defaults"]
    assert build_config(began_with, settings).stage_inputs() == {
        "method.name": "tram",
        "method.tower_width": 8,
        "optimizer.name": "sgd",
        "optimizer.weight_decay": 0.0,
        "epochs": 2,
        "crop_fraction": 0.875,
    }


@pytest.mark.parametrize("key", sorted(FIRST_RELEASE.keys() - {"head_schedule"}))  # a stage has that as its schedule
def test_a_stage_made_under_an_old_default_is_not_reused_under_the_new_one(key):
    old = build_config({"method.name": "sequential", key: FIRST_RELEASE[key]})
    assert old.stage_inputs() != build_config({"method.name": "sequential"}).stage_inputs()


def test_a_record_gains_the_defaults_that_its_run_began_with():
    stored = {"format_version": 1, "data": "d", "settings": {"method.name": "tram"}, "defaults": {"antialias": "fast"}}
    record = upgrade_run_record(stored)
    assert record["settings"]["fewest_val_images"] == 0
    config = build_config(record["defaults"], {"method.name": "tram", "backbone.frozen": True})
    assert config.model_dump(include=set(FIRST_RELEASE)) == FIRST_RELEASE | {"antialias": "fast"}
    assert config.backbone.dense is None
    assert upgrade_run_record(record) == record


def test_a_relabelling_job_that_names_no_precision_ran_in_fp32():
    record = {"format_version": 1, "data": None, "settings": {"models": ["a"], "random_weights": False}}
    assert upgrade_run_record(record)["settings"]["precision"] == "fp32"


def test_a_recipe_that_a_person_wrote_gains_nothing():
    recipe = {"method": {"name": "tram"}, "log_every": 5, "loader": "ffcv"}
    assert upgrade_recipe(recipe) == recipe
