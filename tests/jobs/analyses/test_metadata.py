"""Scores by columns of metadata, and the clusters that the report shows without them."""

import pytest

import cbm_jobs
import toy
from cbm_core import UserError


def pack_with_a_bad_site(folder, **options):
    """Train on images of which the blue ones are from one site, and have the wrong label in test. Return the run."""
    rows = toy.colour_rows(90, 0, 200)
    for number, row in enumerate(rows):
        row |= {"site": "<b>NA</b>" if number % 3 == 2 else ["north", ""][number % 3], "age": 20 + number % 40}
    toy.write_table(folder, rows)
    table = toy.write_table(
        folder, [{**row, "label": "red"} if row["split"] == "test" and row["label"] == "blue" else row for row in rows]
    )
    cbm_jobs.pack_table(table, folder / "data", image="image", label="label", quiet=True, **options)
    cbm_jobs.train("baseline", folder / "data", folder / "run", toy.FROZEN, quiet=True)
    return folder / "run"


def test_evaluate_and_the_report_put_the_worst_site_first(tmp_path, cbm):
    run = pack_with_a_bad_site(tmp_path, metadata=["site", "age"], concepts="*")
    summary = cbm_jobs.inspect(tmp_path / "data", quiet=True)
    assert (summary["metadata"], summary["concepts"]) == (["site", "age"], ["is_red", "is_green"])
    by = cbm_jobs.evaluate(run, quiet=True)["by"]
    assert (by["site"][0]["value"], by["site"][0]["count"], by["site"][0]["score"]) == ("<b>NA</b>", 66, 0)
    assert {entry["value"] for entry in by["site"][1:]} == {"north", "(blank)"}
    assert sorted(entry["value"] for entry in by["age"]) == ["20 to 29", "30 to 39", "40 to 49", "50 to 59"]
    assert "0.000 to 0.055" in cbm("evaluate", run).stdout
    assert cbm("inspect", tmp_path / "data", "--rows").stdout.partition("\n")[0].strip().endswith("site,age")

    cbm_jobs.report(run, tmp_path / "page.html", quiet=True)
    assert "&lt;b&gt;NA&lt;/b&gt;" in (tmp_path / "page.html").read_text()
    assert "north" not in (run / "analyses/summary-test.html").read_text()  # that one goes to MLflow


def test_without_metadata_the_report_shows_the_cluster_that_fails(tmp_path):
    run = pack_with_a_bad_site(tmp_path)
    assert "by" not in cbm_jobs.evaluate(run, quiet=True)
    cbm_jobs.report(run, tmp_path / "page.html", quiet=True)
    assert '<div class="cluster"><h4>Accuracy 0.0% on' in (tmp_path / "page.html").read_text()


def test_a_column_that_is_absent_is_named(tmp_path):
    with pytest.raises(UserError, match=r"--metadata: .*'sight'"):
        pack_with_a_bad_site(tmp_path, metadata="sight")


def test_numbers_with_a_decimal_comma_are_stored_with_a_point(tmp_path):
    rows = [{**row, "age": f"{20 + number},5"} for number, row in enumerate(toy.colour_rows(6, 0, 0))]
    stored = toy.source(tmp_path, rows, split="split", metadata=["age"], decimal=",").rows["metadata/age"]
    assert stored.tolist() == [f"{age}.5" for age in range(20, 26)]
