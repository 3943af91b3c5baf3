"""What a check reports."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from cbm_core.errors import CbmError

Status = Literal["ok", "warning", "failed", "skipped"]


class Verdict(NamedTuple):
    status: Status
    detail: str
    remedy: str = ""


class Finding(NamedTuple):
    check: str
    node: str
    status: Status
    detail: str
    remedy: str = ""


def examined(
    check: str, node: str, examine: Callable[[], Verdict], remedy: str, on_error: Status = "failed"
) -> Finding:
    """An error is a finding like any other, so that the other checks still run. `remedy` is for that case."""
    try:
        return Finding(check, node, *examine())
    except Exception as error:
        text = str(error) if isinstance(error, CbmError | OSError) else f"{type(error).__name__}: {error}"
        return Finding(check, node, on_error, text.strip(), remedy)
