"""Short texts for config keys and their values, from which trials and rows get their names."""

import json
from collections.abc import Sequence

import numpy as np

VAGUE_ENDINGS = ("name", "fingerprint", "checksum")  # a key that ends in one of these is named after its section


def short_key_names(keys: Sequence[str]) -> dict[str, str]:
    """Return a short name for each dotted key, such as `lr` for optimizer.lr and `optimizer` for optimizer.name.

    Keys that would get the same short name keep their full names.
    """
    short_names = {}
    for key in keys:
        section, _, ending = key.rpartition(".")
        short_names[key] = section if section and ending in VAGUE_ENDINGS else ending
    taken = list(short_names.values())
    return {key: name if taken.count(name) == 1 else key for key, name in short_names.items()}


def format_setting(value: object) -> str:
    """Return a config value as short text, such as `0.00001`, `50+50` for a list, or `none`."""
    if isinstance(value, float):
        return np.format_float_positional(value, trim="-") if 1e-6 <= abs(value) < 1e9 else f"{value:g}"
    if isinstance(value, list) or value is None:
        return "+".join(map(format_setting, value or ())) or "none"
    return value if isinstance(value, str) else json.dumps(value)
