"""Restrict, shuffle or blank the privileged columns that training sees, for control experiments."""

from dataclasses import replace

import numpy as np

from cbm_core.config import RunConfig
from cbm_core.errors import UserError, suggest
from cbm_core.schema import Schema
from cbm_shards.format.annotations import UNKNOWN, Annotations
from cbm_shards.hashed_rng import permutation


def used_columns(schema: Schema, config: RunConfig) -> list[str]:
    """Return the names of the privileged columns of `schema` that `config` trains with. Raise for an unknown one."""
    names = [column.name for column in schema.privileged]
    for name in config.privileged.columns or ():
        if name not in names:
            hint = suggest(name, names) if names else "It has none."
            hint = f"Write several as '[{name}]'." if "," in name else hint
            raise UserError(f"privileged.columns: the data has no privileged column {name!r}. {hint}")
    return [] if config.privileged.control == "zero" else list(config.privileged.columns or names)


def apply_privileged_controls(rows: Annotations, schema: Schema, config: RunConfig) -> Annotations:
    """Return `rows` with their privileged columns restricted, blanked or shuffled, as `config.privileged` says.

    A column of `schema` that is left out becomes unknown, and is not removed. A control therefore has exactly the same
    network as the run that it is compared with.
    """
    used = used_columns(schema, config)
    codes = rows.privileged
    if not all(is_used := [column.name in used for column in schema.privileged]):
        codes = np.where(is_used, codes, UNKNOWN)
    if config.privileged.control == "shuffle":
        codes = codes[permutation(len(codes), "privileged", config.seed)]
    return replace(rows, privileged=codes)
