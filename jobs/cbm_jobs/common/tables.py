"""Tables: for people on standard output, and as Markdown."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from cbm_core.errors import some
from cbm_core.storage.spreadsheets import columns_of

Rows = Sequence[Mapping[str, Any]]
MOST_RECALLS = 40
MARKDOWN_ESCAPES = str.maketrans({"|": "\\|", "<": "&lt;", "\n": " "})


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [[_format(value) for value in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in cells:
        table.add_row(*row)
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    console.print()
    console.print(table)


def print_rows(rows: Rows) -> None:
    if columns := columns_of(rows):
        print_table(columns, [list(map(row.get, columns)) for row in rows])


def print_metrics(heading: str, metrics_by_name: Mapping[str, Mapping[str, float]]) -> None:
    print_rows([{heading: name, **metrics} for name, metrics in metrics_by_name.items()])


def print_recalls(per_class: Mapping[str, Any]) -> None:
    """The lowest first."""

    def scores(value: str, own: Mapping[str, Any]) -> dict[str, Any]:
        mistakes = (f"{name} ({count:,})" for name, count in own["predicted"].items() if name != value)
        return {"count": own["count"], "recall": own["recall"], "taken for": some(mistakes, 3)}

    of_concepts = [
        {"concept": concept, "value": value, **scores(value, own)}
        for concept, matrix in per_class.get("concepts", {}).items()
        for value, own in matrix.items()
    ]
    of_label = [{"class": name, **scores(name, own)} for name, own in per_class.get("label", {}).items()]
    for rows in (of_concepts, of_label):
        print_rows(sorted(rows, key=lambda row: row["recall"])[:MOST_RECALLS])
        if len(rows) > MOST_RECALLS:
            print(f"and {len(rows) - MOST_RECALLS:,} more with a higher recall, which --json gives")


def print_findings(findings: Rows) -> None:
    """Nodes that agree share a line. The remedies come last, where they are seen."""
    nodes: dict[tuple[str, ...], list[str]] = {}
    for finding in findings:
        key = tuple(finding[name] for name in ("check", "status", "detail", "remedy"))
        nodes.setdefault(key, []).append(finding["node"])
    checks = [finding["check"] for finding in findings]
    rows = sorted(nodes.items(), key=lambda item: checks.index(item[0][0]))
    print_table(
        ["check", "result", "on", "found"],
        [[check, status, some(on, 2), detail] for (check, status, detail, _), on in rows],
    )
    for check, status, remedy in dict.fromkeys((key[0], key[1], key[3]) for key, _ in rows if key[3]):
        print(f"\n{status.capitalize()}, {check}: {remedy}")


def as_markdown(rows: Rows) -> str:
    columns = columns_of(rows)
    lines = [columns, ["---"] * len(columns), *([_format(row.get(column)) for column in columns] for row in rows)]
    return "".join(f"| {' | '.join(cell.translate(MARKDOWN_ESCAPES) for cell in line)} |\n" for line in lines)


def as_text_table(rows: Rows) -> str:
    columns = columns_of(rows)
    lines = [columns, *([" ".join(_format(row.get(column)).split()) for column in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "".join("   ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)


def with_spreads(rows: Rows) -> list[dict[str, Any]]:
    """For reading: each `NAME_std` joins its `NAME`, and a name's underscores become spaces."""

    def cell(row: Mapping[str, Any], column: str) -> Any:
        value, std = row.get(column), row.get(f"{column}_std")
        if not isinstance(value, float):
            return value
        return f"{value:.3f}" if std is None else f"{value:.3f} ± {std:.3f}"

    columns = [column for column in columns_of(rows) if not column.endswith("_std")]
    return [{column.replace("_", " "): cell(row, column) for column in columns} for row in rows]


def _format(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else "" if value is None else str(value)
