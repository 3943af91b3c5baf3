"""Everything that is known about earlier releases: how to read what they stored as if it were written today.

Each `upgrade_*` function takes a stored document and returns it in the newest format. Readers call it once, and
writers write only the newest format, so no other module looks at a version number. The exception is the answer model,
whose upgrade has to build that model, and so lies in `answers/answer_file.py`.

To change a default of the config:

1. Add its first value to `FIRST_DEFAULTS`, if it is not there yet.
2. Raise `RUN_VERSION`, and let `upgrade_run_record` add the old value to the `defaults` of earlier records.
3. Name the change in CHANGELOG.md.
"""

from collections.abc import Mapping
from typing import Any

Document = dict[str, Any]

DATA_VERSION = 7  # of a data set's or a layer's manifest.json
RUN_VERSION = 2  # of run.json
CONFIG_VERSION = 2  # of a training run's config.yaml
MODEL_VERSION = 4  # of model.json
SWEEP_VERSION = 2  # of sweep.json

# For each key whose default has changed: its first default, which is also how runs behaved before the key existed.
FIRST_DEFAULTS: Mapping[str, Any] = {
    "antialias": False,
    "augment": "crop-flip",
    "calibrate": False,
    "fewest_val_images": 0,
    "head_fit": "steps",
    "head_schedule": "same",
    "head_start": "random",
    "precision": "auto",
}
# The defaults of these keys now depend on other keys. Before version 2 of run.json, they had these fixed values.
_DEFAULTS_BEFORE_RULES = {
    "crop_fraction": "centre",
    "backbone.dense": None,
    "backbone.frozen": False,
    "backbone.name": "resnet18.a1_in1k",
    "optimizer.backbone_lr": None,
    "optimizer.clip_norm": None,
    "schedule.warmup_epochs": 0,
}
# Version 1 of config.yaml has no version number. It is recognised by having all these keys, which a recipe that a
# person wrote is unlikely to have.
_KEYS_OF_A_STORED_CONFIG = frozenset({"streams", "loader", "deterministic", "checkpoint_seconds", "log_every"})
# Before run.json had the key `diverged`, a sweep marked a diverged trial with this sentence in its `error`.
_OLD_DIVERGED_SENTENCE = "It will again, at these settings."


def stage_key_settings(settings: Mapping[str, Any], not_default: Mapping[str, Any]) -> Document:
    """Return the settings that a stage's key is made from: those that differ from their first default.

    So neither a new key nor a new default renames a stored stage, and a stage is never reused under a new default.
    `settings` has every key, and `not_default` those that differ from today's default. Both have dotted names.
    """
    kept = {key: value for key, value in not_default.items() if key not in FIRST_DEFAULTS}
    kept |= {key: settings[key] for key, first in FIRST_DEFAULTS.items() if settings.get(key, first) != first}
    kept["crop_fraction"] = settings["crop_fraction"]  # this has always been in a stage's key, even at its default
    return kept


def upgrade_manifest(manifest: Document) -> Document:
    """Return a data set's or a layer's manifest.json in the newest format, with the same fingerprint.

    The index is not upgraded. One from before version 5 has no groups or signatures.
    """
    if (version := manifest["format_version"]) >= 5:  # later versions only added parts and kinds of data
        return {**manifest, "format_version": DATA_VERSION}
    is_raw = version == 1 or manifest.get("raw_pixels", False)  # the key marks a later layer over version 1
    return {
        **{key: value for key, value in manifest.items() if key != "raw_pixels"},
        "format_version": DATA_VERSION,
        "image_reading": "raw" if is_raw else "blended",
        "cleaned": version == 3 or manifest.get("cleaned", False),  # only cleaned layers had version 3
    }


def upgrade_run_record(record: Document) -> Document:
    """Return the run.json of a run, a sweep or another job in the newest format.

    An older record gains the defaults that its run started with, so that the run resumes with the same settings.
    """
    if "diverged" not in record and _OLD_DIVERGED_SENTENCE in (record.get("error") or ""):
        record = {**record, "diverged": True}
    if record["format_version"] >= RUN_VERSION or not isinstance(settings := record.get("settings"), dict):
        return record
    if record.get("data") is not None and "method.name" in settings:  # a training run
        settings = {**FIRST_DEFAULTS, **settings}
    elif "random_weights" in settings:  # a relabelling job, which at first always ran in fp32
        settings = {"precision": "fp32", **settings}
    defaults = {**FIRST_DEFAULTS, **_DEFAULTS_BEFORE_RULES, **record.get("defaults", {})}
    return {**record, "format_version": RUN_VERSION, "settings": settings, "defaults": defaults}


def upgrade_sweep_index(index: Document) -> Document:
    """Return a sweep.json in the newest format. Version 1 has no winner until the sweep's command is repeated."""
    return {"winner": None, **index, "format_version": SWEEP_VERSION}


def upgrade_recipe(recipe: Mapping[str, Any]) -> Document:
    """Return the config keys of a parsed YAML `recipe`.

    If it is the config.yaml of an earlier release's run, the keys that release lacked are added with the values that
    match its behaviour.
    """
    keys = {key: value for key, value in recipe.items() if key != "format_version"}
    is_version_1 = "format_version" not in recipe and recipe.keys() >= _KEYS_OF_A_STORED_CONFIG
    return {**FIRST_DEFAULTS, "crop_fraction": "centre", **keys} if is_version_1 else keys


def upgrade_model_card(card: Document) -> Document:
    """Return a saved model's model.json in the newest format."""
    if card["format_version"] >= 2:  # later versions only added parts, `revisions` and kinds of data
        return {**card, "format_version": MODEL_VERSION}
    preprocessing = dict(card["preprocessing"])
    image_reading = "blended" if preprocessing.pop("as_viewed", False) else "raw"
    return {
        **card,
        "format_version": MODEL_VERSION,
        "config": {**FIRST_DEFAULTS, **card["config"]},
        "preprocessing": {**preprocessing, "image_reading": image_reading, "bit_depth": None},
    }
