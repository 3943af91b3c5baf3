"""The failures that the command line reports without a traceback."""

import difflib
from collections.abc import Collection, Iterable

LOWER_RATE = "Try a lower optimizer.lr, with a new --out."


class CbmError(Exception):
    """A failure whose message is the whole story."""


class UserError(CbmError):
    """A mistake in the user's arguments, config or files."""


class Damaged(UserError):
    """A stored file is not as it was written. The message names it."""


class Diverged(CbmError):
    """Training produced a value that is not finite."""


class OutOfMemory(CbmError):
    """A step needs more memory than its device has."""


class DecoderDied(CbmError):
    """One of the loader's processes was killed. Unlike a mistake, that may not happen a second time."""


class Stopped(CbmError):
    """A sweep gave up on a trial that was doing worse than the others."""


class Interrupted(CbmError):
    """Work was asked to end, and has saved what it could."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or else lists a few."""
    by_lower = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    return f"Choose from {some(by_lower.values(), 20)}."


def check_choice(flag: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"Unknown {flag} {value!r}. {suggest(value, choices)}")


def some(names: Iterable[str], limit: int = 8) -> str:
    """The first few names, and how many were left out."""
    names = list(names)
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
