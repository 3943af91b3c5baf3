"""From a text file's bytes to its text."""

import codecs
from pathlib import Path

import charset_normalizer

from cbm_core.errors import UserError

# Single-byte encodings cannot be told apart reliably, so only the commonest is ever guessed.
GUESSED = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
WINDOWS = "Windows-1252"


def decode_text(content: bytes, path: Path) -> str:
    return text_and_encoding(content, path)[0]


def text_and_encoding(content: bytes, path: Path, stated: str | None = None) -> tuple[str, str]:
    encoding = stated or _guess(content)
    try:
        return content.decode(encoding).removeprefix("\ufeff"), encoding
    except LookupError:
        raise UserError(f"Unknown --encoding {encoding!r}. Examples are utf-8, cp1250 and shift-jis.") from None
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(f"{path} is not {encoding} text, at line {line}. Save it as 'CSV UTF-8'.") from None


def _guess(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and not content.startswith(codecs.BOM_UTF32_LE):
        return "UTF-16"
    is_wide = b"\0" in content[:8]
    if not is_wide and _is_mostly_utf8(content):
        return "UTF-8"
    best = charset_normalizer.from_bytes(content, cp_isolation=GUESSED if is_wide else ["cp1252"]).best()
    return "UTF-8" if best is None else WINDOWS if best.encoding == "cp1252" else best.encoding


def _is_mostly_utf8(content: bytes) -> bool:
    """A stray byte in UTF-8 is damage to report, and no reason to misread all the other letters."""
    text = content.decode(errors="replace")
    return text.isascii() or 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore"))
