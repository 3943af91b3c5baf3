import csv
import io

from hypothesis import example, given
from hypothesis import strategies as st

from cbm_core.storage.spreadsheets import as_csv


def test_formulas_become_text_and_numbers_stay_numbers():
    cells = ["=1+1", "@sum", "-2+3", "-2.5", -1e-7, "a=b"]
    assert as_csv([{"+": cell} for cell in cells]) == "'+\n'=1+1\n'@sum\n'-2+3\n-2.5\n-1e-07\na=b\n"


@given(st.text('a=,"\r\n').map("a{}".format))
@example("a\r=1+1")
def test_a_cell_stays_one_cell(cell):
    text = as_csv([{"first": cell, "last": cell}])
    assert list(csv.reader(io.StringIO(text, newline=""))) == [["first", "last"], [cell, cell]]
