import warnings

import pytest
from matplotlib import font_manager

from cbm_jobs.common import plots
from cbm_jobs.common.figure_files import save_figure


def figure_of(name):
    return plots.bar_chart([{"concept": name, "error": 0.5}], "concept", ["error"], "title")


def test_a_letter_that_the_usual_font_lacks_comes_from_another(tmp_path):
    figure = figure_of("é \u2312 \u23b4")  # matplotlib's own STIX has the last
    with warnings.catch_warnings(action="error"):
        save_figure(figure, tmp_path / "a.png")
        figure.savefig(tmp_path / "b.png")  # which would warn of any missing glyph


def test_letters_that_no_font_has_are_named_once(tmp_path, monkeypatch):
    monkeypatch.setattr(
        font_manager.fontManager, "ttflist", [f for f in font_manager.fontManager.ttflist if "DejaVu" in f.name]
    )
    with pytest.warns(UserWarning, match="No font here can draw 红色, so a.png has boxes") as said:
        save_figure(figure_of("红色"), tmp_path / "a.png")
    assert len(said) == 1
