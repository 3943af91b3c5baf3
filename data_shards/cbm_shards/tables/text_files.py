"""Turns a text file's bytes into text."""

import chardet

from cbm_core.errors import UserError
from cbm_core.storage.files import Location

# A short table has too few accented letters to choose among all the encodings that chardet knows.
DETECTED_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "cp1250"),  # Western and Central European
    *("cp1251", "koi8-r", "cp866"),  # Cyrillic
    *("cp1253", "cp1255", "cp1256", "cp874"),  # Greek, Hebrew, Arabic and Thai
    *("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949"),  # Japanese, Chinese and Korean
)
ADVICE = "Save it as 'CSV UTF-8', or state --encoding."


def decode_text(content: bytes, path: Location) -> str:
    """Return the text in `content`, in the encoding that is detected. `path` names the file in messages."""
    return text_and_encoding(content, path)[0]


def text_and_encoding(content: bytes, path: Location, stated: str | None = None) -> tuple[str, str]:
    """Decode a text file.

    Args:
        content: The file's bytes.
        path: The file's name, for messages.
        stated: The encoding that the user gave. By default it is detected.

    Returns:
        The text without any byte order mark, and the encoding's name. Plain ASCII is called utf-8.

    Raises:
        UserError: If the encoding is unknown, or `content` is not text in that encoding.
    """
    encoding = (
        stated or chardet.detect(content, max_bytes=len(content) + 1, include_encodings=DETECTED_ENCODINGS)["encoding"]
    )
    if encoding is None:
        raise UserError(f"{path} does not look like text. {ADVICE}")
    try:
        text = content.decode(encoding)
    except LookupError:
        raise UserError(f"Unknown --encoding {encoding!r}. Examples are utf-8, cp1250 and shift-jis.") from None
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(f"{path} is not {encoding} text, at line {line}. {ADVICE}") from None
    return text.removeprefix("\ufeff"), "utf-8" if encoding == "ascii" else encoding.lower()
