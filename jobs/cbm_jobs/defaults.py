"""Defaults that are better than those of the first release. New runs get them, and stored runs keep their own.

`RunConfig`'s defaults never change, since stored configs and the names of stored stages rest on them.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cbm_distributed.run_folder import RunRecord

IMPROVED_DEFAULTS = {"antialias": "fast", "precision": "fastest"}


def defaults_for(record: "RunRecord | None") -> dict[str, Any]:
    """Those that a stored run or sweep began with, so that the same command resumes it."""
    return {
        key: value
        for key, value in IMPROVED_DEFAULTS.items()
        if record is None or record.settings.get(f"default.{key}", record.settings.get(key)) == value
    }


def as_settings(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """For a sweep's record, which lacks any key that differs between its trials."""
    return {f"default.{key}": value for key, value in defaults.items()}
