"""The parts of the report that need no browser."""

import pytest

from cbm_jobs.reports.page import _describe_curve


@pytest.mark.parametrize(
    ("metric", "values", "ending"),
    [
        ("accuracy", [0.5, 0.7, 0.699, 0.9], "from 50.0% to 90.0%."),
        (
            "accuracy",
            [0.8, 0.82, 0.4, 0.9],
            "to 90.0%, and on the way it worsens from 82.0% to 40.0%, at 2 of 3 groups.",
        ),
        ("accuracy", [0.8, 0.4, 0.4], "from 80.0% to 40.0%."),
        ("rmse", [2.0, 3.0, 1.0], "to 1.00, and on the way it worsens from 2.00 to 3.00, at 1 of 2 groups."),
    ],
)
def test_a_caption_names_any_fall(metric, values, ending):
    assert _describe_curve("in turn", [{metric: value} for value in values], metric).endswith(ending)
