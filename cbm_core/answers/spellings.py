"""Reads the text of one value: a number, yes or no, "can't tell", or the name of a category.

Tables, `--set` and HTTP requests all use these functions, so a value means the same wherever it is given.
"""

import re
import unicodedata
from typing import Literal

NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
LARGEST_NUMBER = 1e30  # leaves float32 room for a square root of the variance
YES_OR_NO = {
    **dict.fromkeys(["yes", "y", "true", "+", "✓", "✔"], 1.0),
    **dict.fromkeys(["no", "n", "false", "✗", "✘"], 0.0),
}
# These are compared in lower case, and without spaces, apostrophes, hyphens and underscores.
CANNOT_TELL = frozenset(
    {"?", "notvisible", "canttell", "cannottell", "dontknow", "donotknow", "unknown", "unsure", "notsure", "uncertain"}
)
DECIMAL = re.compile(r"\+?(-?)0*([0-9]+)(?:\.([0-9]*?)0*)?")  # its groups are the sign and the digits that matter
# Spaces, hyphens and underscores inside a name, except between two digits or as a number's sign.
WORD_GAP = re.compile(r"(?<=[^\W_])[ _-]+(?=[^\W\d_])|(?<=[^\W\d_])([ _]+|-)(?=\d)")


def parse_number(text: str) -> float | None:
    """Return the finite number that `text` spells, or None if it spells none."""
    return float(text) if NUMBER.fullmatch(text) and abs(float(text)) < LARGEST_NUMBER else None


def parse_yes_or_no(text: str) -> float | None:
    """Return 1 if `text` means yes, 0 if it means no, and None for any other text."""
    value = YES_OR_NO.get(text.lower(), parse_number(text))
    return value if value in (0, 1) else None


def says_cannot_tell(text: str) -> bool:
    """Return whether `text` means "can't tell", in any spelling such as `Can’t tell`, `cant_tell` or `unsure`."""
    return re.sub(r"[\s_'’-]", "", text.lower()) in CANNOT_TELL


def spelling_key(text: str) -> str:
    """Return a key that is equal for all spellings of one name.

    Spellings may differ in case, Unicode form, the gaps between words, or the way a number is written.
    """
    key = normalise_text(text).replace("’", "'").replace("–", "-").removesuffix(".")
    if decimal := DECIMAL.fullmatch(key):
        return f"{decimal[1]}{decimal[2]}.{decimal[3] or ''}".removesuffix(".")
    return WORD_GAP.sub("", key)


def normalise_text(text: str) -> str:
    """Return the visible part of `text` in lower case, without the ".0" that a spreadsheet adds to a whole number."""
    return re.sub(r"(?<=[0-9])\.0+$", "", visible_text(text, "NFKC").casefold())


def visible_text(text: str, form: Literal["NFC", "NFKC"]) -> str:
    """Return `text` in the Unicode `form`, with single plain spaces, and without invisible characters."""
    spaced = " ".join(unicodedata.normalize(form, text).split())
    if spaced.isprintable():
        return spaced
    visible = "".join(character for character in spaced if unicodedata.category(character) not in ("Cf", "Cc"))
    return " ".join(visible.split())
