"""The errors that the command line reports without a traceback, and helpers for their messages."""

import difflib
from collections.abc import Collection, Iterable

LOWER_LR_HINT = "Try a lower optimizer.lr, with a new --out."


class CbmError(Exception):
    """The base class of all errors that cbm-tram raises on purpose.

    Its message explains the failure in full, so the command line prints it without a traceback.
    """


class UserError(CbmError):
    """A mistake in the user's arguments, config or files. The message says what to change."""


class Damaged(UserError):
    """A stored file is corrupt or incomplete. The message names the file."""


class Diverged(CbmError):
    """Training produced a loss, gradient or weight that is not finite. A lower learning rate often helps."""


class OutOfMemory(CbmError):
    """A step needs more memory than its device has."""


class DecoderDied(CbmError):
    """One of the loader's processes was killed. Unlike a user's mistake, this is worth a restart."""


class Stopped(CbmError):
    """A sweep stopped a trial early, because it was doing worse than the others."""


class Interrupted(CbmError):
    """The work was asked to stop, for example by SIGTERM, and has saved what it could."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return "Did you mean ...?" with the choice most like `word`, or "Choose from ..." if none of `choices` is."""
    by_lower = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    return f"Choose from {short_list(by_lower.values(), 20)}."


def check_choice(flag: str, value: str, choices: Collection[str]) -> None:
    """Check that an option's value is one of those allowed.

    Args:
        flag: What the message calls the option, such as `--policy`.
        value: The value that the user gave.
        choices: The allowed values.

    Raises:
        UserError: The value is not allowed. The message suggests the nearest choice.
    """
    if value not in choices:
        raise UserError(f"Unknown {flag} {value!r}. {suggest(value, choices)}")


def short_list(names: Iterable[str], limit: int = 8) -> str:
    """Join the first `limit` of `names` with commas, and say how many more there are: "a, b and 3 more"."""
    names = list(names)
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
