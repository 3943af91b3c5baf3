"""What `cbm compare` prints."""

from collections.abc import Mapping
from typing import Any

from cbm_jobs.common.tables import print_rows
from cbm_jobs.comparisons.table import readable_rows


def print_comparison(result: Mapping[str, Any]) -> None:
    print_rows(readable_rows(result))
    print("".join(f"\n{note}" for note in result["notes"]))
