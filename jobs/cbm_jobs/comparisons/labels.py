"""Short names for settings."""

import json
from collections.abc import Sequence

import numpy as np

VAGUE = ("name", "fingerprint", "checksum")


def short_names(keys: Sequence[str]) -> dict[str, str]:
    """`lr` for optimizer.lr and `optimizer` for optimizer.name, wherever that is still unambiguous."""
    short = {}
    for key in keys:
        section, _, leaf = key.rpartition(".")
        short[key] = section if section and leaf in VAGUE else leaf
    return {key: name if list(short.values()).count(name) == 1 else key for key, name in short.items()}


def as_text(value: object) -> str:
    if isinstance(value, float):
        return np.format_float_positional(value, trim="-") if 1e-6 <= abs(value) < 1e9 else f"{value:g}"
    if isinstance(value, list) or value is None:
        return "+".join(map(as_text, value or ())) or "none"
    return value if isinstance(value, str) else json.dumps(value)
