"""Values of concepts as people give them."""

import math

import pandas as pd
import pytest

from cbm_core import UserError
from cbm_core.answers.concept_values import encode_values, parse_assignments, parse_corrections, values_as_dict
from cbm_core.schema import Concept
from cbm_jobs.prediction.display import spreadsheet_row

NAN = math.nan
CONCEPTS = (
    Concept(name="wing::black", kind="binary", group="wing"),
    Concept(name="wing::white", kind="binary", group="wing"),
    Concept(name="a", kind="categorical", group="a", categories=("b", "unknown")),
    Concept(name="a=b", kind="binary", group="a=b"),
    Concept(name="weight", kind="real", group="weight", mean=10, std=2),
)


@pytest.mark.parametrize(
    ("values", "codes", "asked"),
    [
        ({"wing": "white"}, [0, 1, NAN, NAN, NAN], [0, 1]),
        ({"wing": "white, black"}, [1, 1, NAN, NAN, NAN], [0, 1]),
        ({"wing": ["black"], "wing::white": "no"}, [1, 0, NAN, NAN, NAN], [0, 1]),
        ({"wing": "None"}, [0, 0, NAN, NAN, NAN], [0, 1]),
        ({"wing::black": 1, "wing": "Can’t tell"}, [1, NAN, NAN, NAN, NAN], [0, 1]),
        ({"a": "unknown", "a=b": "unknown", "weight": 13}, [NAN, NAN, 1, NAN, 1.5], [2, 3, 4]),
        ({"a": "B", "wing::black": "✓", "wing::white": "not_sure"}, [1, NAN, 0, NAN, NAN], [0, 1, 2]),  # as in a table
        ({"a": "?", "weight": "not visible"}, [NAN] * 5, [2, 4]),
    ],
)
def test_concepts_groups_and_cannot_tell(values, codes, asked):
    given = encode_values(values, CONCEPTS)
    assert given.codes[0].tolist() == pytest.approx(codes, nan_ok=True)
    assert given.is_asked[0].nonzero()[:, 0].tolist() == asked


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"wing": "blak"}, "Did you mean 'black'"),
        ({"wing": 1}, "has no choice '1'"),
        ({"wings": "black"}, "Did you mean 'wing'"),
        ({"wing": "black", "wing::black": 0}, "another through its group"),
    ],
)
def test_an_unclear_value_is_refused(values, message):
    with pytest.raises(UserError, match=message):
        encode_values(values, CONCEPTS)


@pytest.mark.parametrize(
    "read",
    [
        lambda: parse_assignments(["wing=black", "wing=white"], CONCEPTS),
        lambda: parse_corrections('{"wing": "black", "wing": "white"}'),
        lambda: values_as_dict(pd.Series(["black", "white"], ["wing", "wing"])),
    ],
)
def test_a_name_that_is_given_twice_is_not_dropped(read):
    with pytest.raises(UserError, match="wing is given two values"):
        read()


def test_a_concept_named_like_a_category_keeps_its_own_value():
    assert parse_assignments(["a=b", "a=b=0", "weight=3"], CONCEPTS) == {"a": "b", "a=b": "0", "weight": "3"}
    values = {"wing::black": 0.1, "wing::white": 0.2, "a": {"b": 0.3, "unknown": 0.7}, "a=b": 0.4, "weight": 12.0}
    row = spreadsheet_row({"concepts": values}, CONCEPTS)
    assert list(row.values()) == [0.1, 0.2, 0.3, 0.7, 0.4, 12.0]
    assert row["concept: a=b"] == 0.4
