"""From a text file's bytes to its text."""

import json
from pathlib import Path

import chardetng_py

from cbm_core.errors import UserError


def decode_text(content: bytes, path: Path) -> str:
    return text_and_encoding(content, path)[0]


def text_and_encoding(content: bytes, path: Path, stated: str | None = None) -> tuple[str, str]:
    wide = json.detect_encoding(content)  # chardetng, like the browser that it comes from, leaves out UTF-16 and UTF-32
    encoding = stated or (chardetng_py.detect(content, allow_utf8=True) if wide == "utf-8" else wide)
    try:
        return content.decode(encoding).removeprefix("\ufeff"), encoding
    except (LookupError, UnicodeError) as error:
        if stated and isinstance(error, LookupError):
            raise UserError(f"Unknown --encoding {encoding!r}. Examples are utf-8, cp1250 and shift-jis.") from None
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(f"{path} is not {encoding} text, at line {line}. Save it as 'CSV UTF-8'.") from None
