"""Formats a comparison for the terminal, for spreadsheets, as Markdown and for MLflow."""

from typing import Any

from cbm_core.config import BUILT_IN_METRICS
from cbm_core.plugins.registry import find_plugin
from cbm_jobs.common.tables import as_markdown, as_text_table, merge_std_columns, print_rows
from cbm_jobs.comparisons.intervals import judge_difference
from cbm_jobs.comparisons.results import Comparison, Difference

MAIN_METRICS = (
    "quadratic_kappa",
    "accuracy",
    "rmse",
    "auc",
    "average_precision",
    "nll",
    "concept_error",
    "concept_rmse",
)
MAX_DIFFERENCE_COLUMNS = 2


def shown_metrics(comparison: Comparison) -> list[str]:
    """Return the metrics that tables for people show: the main built-in ones, and then those of plug-ins."""
    measured = dict.fromkeys(name for row in comparison["rows"] for name in row["metrics"])
    of_plugins = [name for name in measured if name not in BUILT_IN_METRICS or find_plugin("metric", name)]
    minor = ["auc"] if "accuracy" in measured else []  # it is a main metric only of findings
    return list(dict.fromkeys([name for name in MAIN_METRICS if name in measured and name not in minor] + of_plugins))


def spreadsheet_rows(comparison: Comparison) -> list[dict[str, Any]]:
    """Return the rows with every metric, unrounded, and with one number in each cell."""
    rows = []
    for row in comparison["rows"]:
        cells = {"name": row["name"], "recipe": row["recipe"], "chosen": row["chosen"], "seeds": len(row["seeds"])}
        for name, values in row["metrics"].items():
            cells |= {name: values["mean"], f"{name}_std": values["std"]}
        for name, difference in row["difference"].items():
            cells |= {
                f"{name}_difference": difference["mean"],
                f"{name}_difference_low": difference["low"],
                f"{name}_difference_high": difference["high"],
                f"{name}_difference_pairs": difference["pairs"],
            }
        rows.append(cells)
    return rows


def readable_rows(comparison: Comparison) -> list[dict[str, Any]]:
    """Return the rows as people read them: the main metrics as `mean ± std`, the differences, and a verdict."""
    names = shown_metrics(comparison)
    rows = []
    for row in comparison["rows"]:
        title = f"{row['name']} *" if row["chosen"] else row["name"]
        cells: dict[str, Any] = {comparison["split"]: title, "seeds": len(row["seeds"])}
        for name in names:
            values = row["metrics"].get(name)
            cells |= {name: values and values["mean"], f"{name}_std": values and values["std"]}
        if paired := [name for name in names if name in row["difference"]][:MAX_DIFFERENCE_COLUMNS]:
            cells |= {f"Δ {name}": _format_difference(row["difference"][name]) for name in paired}
            cells["verdict"] = judge_difference(paired[0], row["difference"][paired[0]])
        rows.append(cells)
    return merge_std_columns(rows)


def print_comparison(comparison: Comparison) -> None:
    """Print the comparison's table and its notes."""
    print_rows(readable_rows(comparison))
    print_notes(comparison)


def print_notes(comparison: Comparison) -> None:
    """Print an empty line, and then each of the comparison's notes on a line."""
    print("".join(f"\n{note}" for note in comparison["notes"]))


def comparison_markdown(comparison: Comparison) -> str:
    """Return the comparison's table and its notes as Markdown."""
    notes = [f"{note}\n" for note in comparison["notes"]]
    return "\n".join([as_markdown(readable_rows(comparison)), *notes]).rstrip() + "\n"


def mlflow_description(comparison: Comparison, opening: str = "") -> str:
    """Return the text that describes the comparison in MLflow: `opening`, the table and the notes.

    The chosen rows come first. The table is a block of code, because MLflow draws no space between a table's cells.
    """
    rows = readable_rows({**comparison, "rows": sorted(comparison["rows"], key=lambda row: not row["chosen"])})
    return "\n\n".join(filter(None, [opening, f"```\n{as_text_table(rows)}```", *comparison["notes"]])) + "\n"


def _format_difference(difference: Difference) -> str:
    interval = "" if difference["low"] is None else f" ({difference['low']:+.3f} to {difference['high']:+.3f})"
    return f"{difference['mean']:+.3f}{interval}"
