"""The results of the checks of `cbm doctor`."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypedDict

from cbm_core.errors import CbmError

Status = Literal["ok", "warning", "failed", "skipped"]


class Finding(TypedDict):
    """The result of one check on one node."""

    check: str  # its name, such as "GPU" or "MLflow"
    node: str  # where it ran
    status: Status
    detail: str  # what it found
    remedy: str  # what to do about it; empty if nothing


class DoctorResult(TypedDict):
    """What `doctor` returns."""

    passed: bool  # whether no check failed. Warnings do not count
    findings: list[Finding]  # one for each check on each node


class CheckResult(NamedTuple):
    """What a check's function returns. The fields are those of `Finding`."""

    status: Status
    detail: str
    remedy: str = ""

    def as_finding(self, check: str, node: str) -> Finding:
        """Return this result as the finding of the named `check` on the named `node`."""
        return Finding(check=check, node=node, status=self.status, detail=self.detail, remedy=self.remedy)


def run_check(
    check: str, node: str, function: Callable[[], CheckResult], remedy: str, on_error: Status = "failed"
) -> Finding:
    """Run one check and return its finding. An error becomes a finding too, so that the other checks still run.

    Args:
        check: The check's name.
        node: The name of the node that it runs on.
        function: Does the check.
        remedy: The advice to give if `function` raises an error.
        on_error: The status to give if `function` raises an error.
    """
    try:
        result = function()
    except Exception as error:
        text = str(error) if isinstance(error, CbmError | OSError) else f"{type(error).__name__}: {error}"
        result = CheckResult(on_error, text.strip(), remedy)
    return result.as_finding(check, node)
