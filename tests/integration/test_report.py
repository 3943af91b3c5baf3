"""`cbm report` in a real browser."""

import csv
import json
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import toy
from cbm_core import UserError
from cbm_jobs import audit, predict, report, train
from servers import lacking

pytestmark = pytest.mark.integration
SCRIPT = "</script><script>window.ran=1</script><img src=x onerror=window.ran=1>"
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CBM_BROWSER") or shutil.which("chromium") or lacking("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
    yield page
    assert not faults
    assert page.evaluate("window.ran") is None


def packed_with(folder, relabel, **options):
    rows = toy.rich_rows()
    toy.write_table(folder / "source", rows)  # tinted by their first labels
    for row in rows:
        row["label"] = relabel(row["label"])
        row["annotator"] = {0: SCRIPT, 1: "=1+1"}.get(row["annotator"], row["annotator"])
    rows[1]["label"] = rows[2]["label"]  # one annotator's mistake
    return toy.packed(folder, rows, **toy.ROLES, **options)


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    return packed_with(tmp_path_factory.mktemp("hostile"), lambda label: label.replace("red", SCRIPT))


def bars(page, name):
    return page.eval_on_selector_all(
        f"#{name} > div", "rows => Object.fromEntries(rows.map(row => [row.dataset.name, Number(row.dataset.value)]))"
    )


def test_clicking_a_concept_gives_what_the_command_does(page, hostile, tmp_path, client):
    train("sequential", hostile, tmp_path / "clicked", toy.SETTINGS, quiet=True)
    assert toy.cbm("report", tmp_path / "clicked", "--out", tmp_path / "report.html").returncode == 0
    page.goto((tmp_path / "report.html").as_uri())
    page.locator("#gallery button").nth(2).click()
    before, image = bars(page, "classes"), hostile.parent / "source" / page.inner_text("#file")
    page.click("[data-concept=is_red]")
    value = int(page.inner_text("[data-concept=is_red] small") == "✓")
    (result,) = json.loads(toy.cbm("predict", tmp_path / "clicked", image, f"--set=is_red={value}", "--json").stdout)
    assert value == (result["uncorrected"]["concepts"]["is_red"] < 0.5)
    assert before == pytest.approx(result["uncorrected"]["probabilities"], abs=1e-5)
    assert bars(page, "classes") == pytest.approx(result["probabilities"], abs=1e-5) != before
    assert SCRIPT in page.inner_text("#classes")
    page.click("#reset")
    assert bars(page, "classes") == before

    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    (tracked,) = client.search_runs(experiments, "attributes.run_name = 'clicked'")
    copy = client.download_artifacts(tracked.info.run_id, "analyses/report-test.html", str(tmp_path))
    assert (tmp_path / copy).read_bytes() == (tmp_path / "report.html").read_bytes()


@pytest.mark.parametrize(("method", "is_real"), [("joint", False), ("cem", False), ("independent", True)])
def test_every_kind_of_concept_and_head_is_explained_alike(page, hostile, tmp_path, method, is_real):
    data = packed_with(tmp_path, lambda label: 10.0 * toy.CLASSES.index(label), regression=True) if is_real else hostile
    toy.train_here(toy.config(method, {"method.hidden": [8]}), data, tmp_path / "run")
    report(tmp_path / "run", tmp_path / "report.html", data=data, quiet=True)
    page.goto((tmp_path / "report.html").as_uri())
    image = data.parent / "source" / page.inner_text("#file")

    def agrees(corrections):
        (result,) = predict(tmp_path / "run", image, corrections, explain=True)
        if is_real:
            assert float(page.get_attribute("#prediction", "data-value")) == pytest.approx(result["label"], abs=1e-4)
        assert bars(page, "classes") == pytest.approx(result.get("probabilities", {}), abs=1e-5)
        assert bars(page, "contributions") == pytest.approx(result["contributions"], abs=1e-4)
        assert page.get_attribute("#next", "data-name") == result["check_next"]

    agrees({})
    page.click("[data-concept=tone]:has-text('fresh')")
    agrees({"tone": "fresh"})
    page.fill("[data-concept=level]", "12.5")
    page.keyboard.press("Enter")
    agrees({"tone": "fresh", "level": 12.5})


def test_a_pi_model_shows_the_audits_suspects_and_annotators(page, hostile, tmp_path):
    toy.train_here(toy.config("tram"), hostile, tmp_path / "run")
    report(tmp_path / "run", tmp_path / "report.html", data=hostile, images=10, quiet=True)
    found = audit(tmp_path / "run", tmp_path / "audit.csv", data=hostile, quiet=True)
    page.goto((tmp_path / "report.html").as_uri())
    with (tmp_path / "audit.csv").open() as file:
        rows = list(csv.DictReader(file))
    disputed = [row["image"] for row in rows if row["label"] != row["suggested"]]
    assert disputed
    assert page.locator(".suspects .file").all_inner_texts() == disputed[:10]
    assert page.eval_on_selector_all(".suspects img", "all => all.every(image => image.naturalWidth >= 18)")
    shown = page.locator(".audit td:first-child").all_inner_texts()
    assert shown == [row["annotator"] for row in reversed(found["annotators"])]
    assert SCRIPT in shown
    assert {row["annotator"] for row in rows} == {SCRIPT, "'=1+1", "2", "3"}
    with pytest.raises(UserError, match="is not a report"):
        report(tmp_path / "run", tmp_path / "audit.csv", data=hostile)
