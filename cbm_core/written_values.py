"""Reads a number, a yes or no, or "can't tell" as people write them, in a table or in a request."""

import re

NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
LARGEST_NUMBER = 1e30  # so that a standard deviation still fits in float32
YES_WORDS = frozenset({"yes", "y", "true", "+", "✓", "✔"})
NO_WORDS = frozenset({"no", "n", "false", "✗", "✘"})
# Written without spaces, apostrophes, hyphens and underscores.
CANNOT_TELL_WORDS = frozenset(
    {"?", "canttell", "cannottell", "dontknow", "donotknow", "notsure", "notvisible", "uncertain", "unknown", "unsure"}
)


def parse_number(text: str) -> float | None:
    """Return the value of a plain number such as `-1.5e3`, or None if `text` is anything else or is too large."""
    return float(text) if NUMBER.fullmatch(text) and abs(float(text)) < LARGEST_NUMBER else None


def parse_yes_no(text: str) -> float | None:
    """Return 1.0 if `text` means yes (`1`, `Yes`, `true`, a tick), 0.0 if it means no, and None otherwise."""
    if text.lower() in YES_WORDS:
        return 1.0
    if text.lower() in NO_WORDS:
        return 0.0
    value = parse_number(text)
    return value if value in (0, 1) else None


def says_cannot_tell(text: str) -> bool:
    """Return True if `text` says that a person could not answer, in any spelling such as `Can’t tell` or `not_sure`."""
    return re.sub(r"[\s_'’-]", "", text.lower()) in CANNOT_TELL_WORDS
