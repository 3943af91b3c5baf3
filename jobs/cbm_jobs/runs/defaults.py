"""Defaults that are better than `RunConfig`'s own. New runs get them, and a stored run keeps those in its record.

`RunConfig`'s defaults never change, since stored configs and the names of stored stages rest on them.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cbm_distributed.run_folder import RunFolder

IMPROVED_DEFAULTS = {
    "antialias": "fast",
    "precision": "fastest",
    "head_schedule": "cosine",
    "head_start": "fitted",
    "fewest_val_images": 50,
}


def defaults_for(run: "RunFolder") -> dict[str, Any]:
    record = run.record()
    return IMPROVED_DEFAULTS if record is None else record.defaults
