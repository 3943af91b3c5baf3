"""From a text file's bytes to its text."""

import json
from pathlib import Path

import chardetng_py

from cbm_core.errors import UserError


def decode_text(content: bytes, path: Path) -> str:
    return text_and_encoding(content, path)[0]


def text_and_encoding(content: bytes, path: Path, stated: str | None = None) -> tuple[str, str]:
    encoding = stated or _detected(content)
    try:
        return content.decode(encoding).removeprefix("\ufeff"), encoding
    except (LookupError, UnicodeError) as error:
        if stated and isinstance(error, LookupError):
            raise UserError(f"Unknown --encoding {encoding!r}. Examples are utf-8, cp1250 and shift-jis.") from None
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(
            f"{path} is not {encoding} text, at line {line}. Save it as 'CSV UTF-8', or state --encoding."
        ) from None


def _detected(content: bytes) -> str:
    if (wide := json.detect_encoding(content)) != "utf-8":  # chardetng leaves out UTF-16 and UTF-32
        return wide
    # The hint of a Western country keeps a lone µ or ï in Windows-1252, but it would rule out Windows-1250.
    guess: str = chardetng_py.detect(content, allow_utf8=True)
    return guess if guess in ("UTF-8", "windows-1250") else chardetng_py.detect(content, tld=b"de")
