"""One table, saved in the many ways that people save them. Rows are lists of text, with the header first."""

import csv
import io
import json
import re

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

FRACTION = re.compile(r"-?[0-9]+\.[0-9]+")
TITLES = [["Field season, 2024"], [], ["exported by", "the lab"]]


def text(rows, delimiter=",", end="\n"):
    csv.writer(buffer := io.StringIO(), delimiter=delimiter, lineterminator=end).writerows(rows)
    return buffer.getvalue()


def typed(cell):
    """Return a cell as a spreadsheet would store it: as a number if it looks like one."""
    if re.fullmatch(r"0|-?[1-9][0-9]*", cell):
        return int(cell)
    return float(cell) if FRACTION.fullmatch(cell) else cell or None


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append([typed(cell) for cell in row])
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def parquet(rows):
    pq.write_table(pa.table([list(column) for column in zip(*rows[1:], strict=True)], rows[0]), buffer := io.BytesIO())
    return buffer.getvalue()


def json_lines(rows):
    objects = ({key: typed(cell) for key, cell in zip(rows[0], row, strict=True) if cell} for row in rows[1:])
    first = dict(zip(rows[0], map(typed, rows[1]), strict=True))  # names every column, in order
    return "".join(json.dumps(first if n == 0 else row) + "\n" for n, row in enumerate(objects))


def edited(rows, columns, edit):
    """Change the cells of the columns that match a regular expression. `edit` is a function or a mapping."""
    change = edit if callable(edit) else lambda cell: edit.get(cell, cell)
    chosen = [bool(re.fullmatch(columns, header)) for header in rows[0]]
    return [
        rows[0],
        *(
            [change(cell) if is_chosen else cell for cell, is_chosen in zip(row, chosen, strict=True)]
            for row in rows[1:]
        ),
    ]


def with_commas(rows):
    return edited(rows, ".*", lambda cell: cell.replace(".", ",") if FRACTION.fullmatch(cell) else cell)


def padded(rows, width):
    return [[*row, *[""] * (width - len(row))] for row in rows]


WAYS = {
    "tsv": lambda rows: text(rows, "\t"),
    "xlsx": lambda rows: workbook(data=rows),
    "xlsx with notes and titles": lambda rows: workbook(notes=TITLES, data=[*TITLES, *rows[:3], [], *rows[3:]]),
    "parquet": parquet,
    "json lines": json_lines,
    "semicolons and decimal commas": lambda rows: text(with_commas(rows), ";"),
    "excel's sep line": lambda rows: "sep=;\r\n" + text(rows, ";", "\r\n"),
    "bom": lambda rows: text(rows).encode("utf-8-sig"),
    "utf-16": lambda rows: text(rows, "\t", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda rows: text(rows).encode("utf-16-le"),
    "windows-1252": lambda rows: text([["Größe – übersicht"], *rows], ";", "\r\n").encode("cp1252"),
    "cr": lambda rows: text([*TITLES, *rows], end="\r"),
    "title rows": lambda rows: text([*TITLES, *rows]),
    "padded title rows": lambda rows: text([*padded(TITLES, len(rows[0])), *rows]),
    "empty rows": lambda rows: text([[], rows[0], [], *rows[1:3], [""] * len(rows[0]), *rows[3:], [], []]),
    "upper-case headers": lambda rows: text([[header.upper() for header in rows[0]], *rows[1:]]),
    "headers with spaces": lambda rows: text([[f" {h.replace('_', ' ').title()} " for h in rows[0]], *rows[1:]]),
    **{
        f"split {name}": lambda rows, name=name: text(edited(rows, "split", {"val": name, "train": " TRAIN "}))
        for name in ("valid", "Validation", "dev")
    },
    "windows paths": lambda rows: text(edited(rows, "image", lambda cell: ".\\" + cell.replace("/", "\\"))),
    "full windows paths": lambda rows: text(edited(rows, "image", lambda c: "C:\\My data\\" + c.replace("/", "\\"))),
    **{
        f"concepts as {yes} and {missing}": lambda rows, spelling={"1": yes, "0": no, "": missing}: text(
            edited(rows, "has_.*", spelling), ";"
        )
        for yes, no, missing in [("1.0", "0.0", "NA"), ("yes", "No", "?"), ("TRUE", "FALSE", " ")]
    },
}


def saved(rows, way):
    """Return the bytes of the table, saved in one of the `WAYS`."""
    content = WAYS[way](rows)
    return content if isinstance(content, bytes) else content.encode()
