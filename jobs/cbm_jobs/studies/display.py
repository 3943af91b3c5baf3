"""What `cbm reproduce` prints."""

from collections.abc import Mapping
from typing import Any

from cbm_jobs.common.tables import print_rows, with_spreads


def print_study(result: Mapping[str, Any]) -> None:
    print_rows(with_spreads(result["rows"]))
    print(f"\n{result['summary']}")


def print_simulation(result: Mapping[str, Any]) -> None:
    for table in (entry for entry in result.values() if isinstance(entry, list)):
        print_rows(table)
    print(f"\n{result['summary']}")
