"""`cbm report` in a real browser."""

import csv
import json

import pytest

import toy
from cbm_core import UserError
from cbm_jobs import audit, predict, report, train

pytestmark = pytest.mark.integration
SCRIPT = "</script><script>window.ran=1</script><img src=x onerror=window.ran=1>"
CONTRAST = """node => {
  const numbers = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (c) => (c /= 255) <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4;
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  let behind = node;
  while (numbers(getComputedStyle(behind).backgroundColor)[3] === 0) behind = behind.parentElement;
  const ratio = light(numbers(getComputedStyle(node).color)) / light(numbers(getComputedStyle(behind).backgroundColor));
  return Math.max(ratio, 1 / ratio);
}"""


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
    value = int(page.inner_text("[data-concept=is_red] b") == "✓")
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


@pytest.mark.parametrize(
    ("method", "route", "is_real"),
    [
        ("cem", "classes", False),
        ("joint", "concepts", False),
        ("cem", "concepts", False),
        ("independent", "concepts", True),
    ],
)
def test_evidence_is_weighed_alike(page, hostile, tmp_path, method, route, is_real):
    data = packed_with(tmp_path, lambda label: 10.0 * toy.CLASSES.index(label), regression=True) if is_real else hostile
    toy.train_here(toy.config(method, {"method.hidden": [8], "epochs": 1}), data, run := tmp_path / "run")
    toy.fit_answers(run, data, route=route, costs={"tone": 1.5}, sure=0.6)
    report(run, tmp_path / "report.html", data=data, quiet=True)
    page.goto((tmp_path / "report.html").as_uri())

    def agrees(corrections, use="evidence"):
        (result,) = predict(run, data.parent / "source" / page.inner_text("#file"), corrections, use=use, explain=True)
        if is_real:
            assert float(page.get_attribute("#prediction", "data-value")) == pytest.approx(result["label"], abs=1e-4)
        assert bars(page, "classes") == pytest.approx(result.get("probabilities", {}), abs=1e-5)
        assert bars(page, "contributions") == pytest.approx(result["contributions"], abs=1e-4)
        assert page.get_attribute("#next", "data-name") == (result.get("ask_next") or result.get("check_next") or "")
        assert page.get_attribute("#next", "data-sure") == str(result.get("sure_enough", False)).lower()

    for position in range(3):
        page.locator("#gallery button").nth(position).click()
        agrees({})
        page.fill("[data-concept=level]", "12.5")
        page.keyboard.press("Enter")
        agrees({"level": 12.5})
    page.click("[data-concept=tone]:has-text('fresh')")
    agrees({"tone": "fresh", "level": 12.5})
    page.click("#choices button:text-is('no')")
    agrees({"tone": "fresh", "level": 12.5, "is_red": 0})
    page.select_option("#use", "override")
    agrees({"tone": "fresh", "level": 12.5, "is_red": 0}, "override")


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    """A run with a group of seven binary concepts, and names that a spreadsheet would run."""
    folder, rows = tmp_path_factory.mktemp("grouped"), toy.rich_rows()
    for n, row in enumerate(rows):
        row |= {
            f"has_long_wing_colour::shade {j}": int(toy.CLASSES[j % 3] == row["label"] or n % 7 == j) for j in range(7)
        }
        row["tone"] = row["tone"].replace("warm", '=1+"1"')
    data = toy.packed(folder, rows, split="split", concepts=["has_*", "tone", "level"])
    toy.train_here(toy.config("joint", {"optimizer.lr": 1e-9, "epochs": 1}), data, folder / "run")
    toy.fit_answers(folder / "run", data, route="classes", costs={"tone": 100, "level": 100})
    return folder


def test_answers_to_new_images_outlast_a_reload_and_are_saved_for_predict(page, grouped, tmp_path):
    photos = grouped / "source/val"
    assert toy.cbm("report", grouped / "run", photos, "--out", tmp_path / "new.html").returncode == 0
    page.goto((tmp_path / "new.html").as_uri())
    assert page.inner_text("#tally") == "11 of 11 are under 95% sure. 0 answered."
    page.locator("#choices input").nth(1).focus()
    page.keyboard.press("Space")
    page.keyboard.press("Enter")
    assert page.evaluate("document.activeElement.closest('#question') !== null")
    page.click("[data-concept=tone]:has-text('=1')")
    page.fill("#choices input", "-2.5")
    page.click("#choices button:text-is('Answer')")
    first = bars(page, "classes")
    page.locator("#gallery button").nth(1).click()
    page.click("#choices button:has-text('tell')")
    asked_instead = page.get_attribute("#next", "data-name")
    page.fill("#annotator", "Zoë")
    page.reload()
    assert page.inner_text("#tally").endswith("2 answered.")
    with page.expect_download() as saving:
        page.click("#save")
    saving.value.save_as(tmp_path / "answers.csv")
    assert ',"=' not in (tmp_path / "answers.csv").read_text()
    results = predict(grouped / "run", photos, answers=tmp_path / "answers.csv", use="evidence", quiet=True)
    shades = {f"has_long_wing_colour::shade {j}": int(j == 1) for j in range(7)}
    assert (results[0]["annotator"], results[0]["answers"]) == ("Zoë", {**shades, "tone": '=1+"1"', "level": -2.5})
    assert results[0]["probabilities"] == pytest.approx(first, abs=1e-5)
    assert results[1]["ask_next"] == asked_instead != results[2]["ask_next"] == "has_long_wing_colour"


@pytest.mark.parametrize(("width", "scheme"), [(360, "light"), (1280, "dark")])
def test_an_expert_can_work_in_it(page, grouped, tmp_path, width, scheme):
    report(grouped / "run", tmp_path / "report.html", data=grouped / "data", quiet=True)
    page.set_viewport_size({"width": width, "height": 700})
    page.emulate_media(color_scheme=scheme)
    page.goto((tmp_path / "report.html").as_uri())
    wrong = {own["image"] for own in predict(grouped / "run", data=grouped / "data") if own["label"] != own["truth"]}
    assert page.inner_text("#tally").startswith(f"{len(wrong)} of 13 are wrong.")
    visited = []
    for _ in wrong:
        visited.append(page.inner_text("#file"))
        page.click("#next-open")
    assert set(visited) == wrong

    page.click("#use-recorded")
    assert page.locator(".chip.changed:not(.sample)").count()
    page.click("#save")
    assert page.inner_text("#tally").endswith(" 0 answered.")

    chip = page.locator("button.chip").nth(3)
    chip.scroll_into_view_if_needed()
    box, belief, states = chip.bounding_box(), chip.locator("small").inner_text(), []
    for _ in range(3):
        page.mouse.click(box["x"] + box["width"] - 3, box["y"] + 5)
        assert (chip.bounding_box(), chip.locator("small").inner_text()) == (pytest.approx(box, abs=1), belief)
        assert chip.locator("small").evaluate(CONTRAST) >= 4.5
        states.append((chip.get_attribute("aria-pressed"), chip.get_attribute("aria-label").split()[-1]))
        assert ("→" in page.inner_text("#classes")) == (states[-1][0] == "true")
    assert states == [("true", "changed."), ("true", "confirmed."), ("false", f"{belief}.")]
    assert chip.get_attribute("aria-label").startswith("long wing colour: shade 3.")
    assert page.locator("#concepts button[tabindex='0']").count() == 1
    page.keyboard.press("ArrowRight")
    assert page.evaluate("document.activeElement.dataset.concept").endswith("shade 4")

    photo, question = (page.locator(name).bounding_box() for name in ("#picture", "#question"))
    assert question["y"] + question["height"] - photo["y"] < 700
    assert page.evaluate(
        "[document.documentElement, document.querySelector('.quality')].every(e => e.scrollWidth <= e.clientWidth)"
    )
    page.check("#show-maps")
    chip.hover()
    (result,) = predict(grouped / "run", grouped / "source" / page.inner_text("#file"), maps=True)
    shade = page.evaluate(
        "[...map.getContext('2d').getImageData(0, 0, map.width, map.width).data].filter((_, n) => n % 4 == 3)"
    )
    assert shade == pytest.approx(0.75 * 255 * (1 - result["maps"]["has_long_wing_colour::shade 3"].flatten()), abs=2)


def test_a_pi_model_shows_the_audits_suspects_and_annotators(page, hostile, tmp_path):
    toy.train_here(toy.config("tram"), hostile, tmp_path / "run")
    report(tmp_path / "run", tmp_path / "report.html", data=hostile, images=10, quiet=True)
    page.goto((tmp_path / "report.html").as_uri())
    assert "val labels" in page.inner_text("#size")  # a page trains no folds
    found = audit(tmp_path / "run", tmp_path / "audit.csv", data=hostile, parallel=1, quiet=True)
    report(tmp_path / "run", tmp_path / "report.html", data=hostile, images=10, quiet=True)
    page.goto((tmp_path / "report.html").as_uri())
    with (tmp_path / "audit.csv").open() as file:
        rows = list(csv.DictReader(file))
    disputed = [row["image"] for row in rows if row["label"] != row["suggested"]]
    assert disputed
    assert page.locator(".suspects .file").all_inner_texts() == disputed[:10]
    assert page.eval_on_selector_all(".suspects img", "all => all.every(image => image.naturalWidth >= 18)")
    shown = page.locator(".audit td:first-child").all_inner_texts()
    assert shown == [row["annotator"] for row in sorted(found["annotators"], key=lambda row: row["high"])]
    assert page.inner_text("#size").startswith(f"About {found['wrong']:.0f} of the {found['count']} train labels")
    assert page.locator(".audit h2").all_inner_texts() == ["Wrong labels", "Annotators", "Labels to check"]
    confidences = [float(row["confidence"]) for row in rows if row["label"] != row["suggested"]][:10]
    for text, own in zip(page.locator(".suggestion").all_inner_texts(), confidences, strict=True):
        assert (text.startswith("Probably"), text.endswith(f"({min(own, 0.99):.0%})")) == (own >= 0.8, True)
    assert SCRIPT in shown
    assert {row["annotator"] for row in rows} == {SCRIPT, "'=1+1", "2", "3"}
    with pytest.raises(UserError, match="is not a report"):
        report(tmp_path / "run", tmp_path / "audit.csv", data=hostile)


def test_the_rules_and_the_images_that_most_show_a_concept_are_the_models(hostile, page, tmp_path):
    settings = {**toy.SETTINGS, "backbone.frozen": True, "augment": "none", "method.concepts_per_class": 2}
    toy.train_here(toy.config("post-hoc", settings), hostile, run := tmp_path / "run")
    report(run, tmp_path / "page.html", data=hostile, images=1, quiet=True)
    page.goto((tmp_path / "page.html").as_uri())
    assert page.locator(".rule h4").all_inner_texts() == [SCRIPT, "blue", "green"]
    assert [rule.locator("p").count() for rule in page.locator(".rule").all()] == [1 + 2] * 3
    values = {result["image"]: result["concepts"]["is_red"] for result in predict(run, data=hostile, quiet=True)}
    ranked = sorted(values.values())  # some tie in 32 bits
    for end, expected in {"least": ranked[:4], "most": ranked[:-5:-1]}.items():
        shown = page.locator(".extremes").first.locator(f".{end} img").all()
        assert [values[picture.get_attribute("alt")] for picture in shown] == pytest.approx(expected, rel=1e-5)
