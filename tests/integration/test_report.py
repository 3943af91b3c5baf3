"""`cbm report` in a real browser."""

import csv
import html
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kinds
import toy
from cbm_core import UserError
from cbm_jobs import audit, pack_table, predict, report, train

pytestmark = pytest.mark.integration
SCRIPT = "</script><script>window.ran=1</script><img src=x onerror=window.ran=1>"
FITS_ITS_WIDTH = "node => node.scrollWidth <= node.clientWidth"
CONTRAST = """node => {
  const numbers = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (c) => (c /= 255) <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4;
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  let behind = node;
  while (numbers(getComputedStyle(behind).backgroundColor)[3] === 0) behind = behind.parentElement;
  const ratio = light(numbers(getComputedStyle(node).color)) / light(numbers(getComputedStyle(behind).backgroundColor));
  return Math.max(ratio, 1 / ratio);
}"""


def pack_relabelled(folder, relabel, **options):
    """Pack the toy data with other labels, and with annotators whose names are a script and a formula."""
    rows = toy.rich_rows()
    toy.write_table(folder / "source", rows)  # tinted by their first labels
    for row in rows:
        row["label"] = relabel(row["label"])
        row["annotator"] = {0: SCRIPT, 1: "=1+1"}.get(row["annotator"], row["annotator"])
    rows[1]["label"] = rows[2]["label"]  # one annotator's mistake
    return toy.packed(folder, rows, **toy.ROLES, **options)


@pytest.fixture(scope="module")
def data_with_script(tmp_path_factory):
    """Data in which one class is named by the text SCRIPT."""
    return pack_relabelled(tmp_path_factory.mktemp("script"), lambda label: label.replace("red", SCRIPT))


@pytest.fixture(scope="module")
def real_labels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    return pack_relabelled(folder, lambda label: 10.0 * toy.CLASSES.index(label), regression=True)


def bar_values(page, name):
    """Return the value of each bar in the element with this id, by its name."""
    return page.eval_on_selector_all(
        f"#{name} > div", "rows => Object.fromEntries(rows.map(row => [row.dataset.name, Number(row.dataset.value)]))"
    )


def parse_number(text):
    return float(text.replace("−", "-").strip("×% "))


def visible_texts(page, selector, *parts):
    """Return, for each visible match of `selector`, the text of these parts of it."""
    script = """(nodes, parts) => nodes.filter(node => node.checkVisibility())
        .map(node => parts.map(part => node.querySelector(part)?.innerText ?? ""))"""
    return page.eval_on_selector_all(selector, script, parts)


def chances_by_the_rules(page):
    """Work out each class's probability as a reader would, from the printed numbers of the rules."""
    scores = {}
    for position, (name,) in enumerate(visible_texts(page, ".rule", "h4"), start=1):
        *lines, total = visible_texts(page, f".rule:nth-child({position}) p", "b", ".name", ".times", "output")
        score = 0
        for points, text, times, printed in lines:
            if points:
                value = parse_number(points) * parse_number(times or "1")
            else:
                value = score / parse_number(text.split("÷")[1]) - score if "÷" in text else parse_number(printed)
            assert value == pytest.approx(parse_number(printed), abs=0.03 + 0.001 * abs(parse_number(points or "20")))
            score += value
        assert sum(parse_number(line[3]) for line in lines) == pytest.approx(
            parse_number(total[3]), abs=0.005 * (len(lines) + 1)
        )
        scores[name] = score
    weights = np.exp(list(scores.values()))
    return dict(zip(scores, weights / weights.sum(), strict=True))


def test_clicking_a_concept_gives_what_predict_does(page, data_with_script, tmp_path, client, monkeypatch):
    monkeypatch.setenv("CBM_MLFLOW_SHARE", "all")
    train("sequential", data_with_script, tmp_path / "clicked", toy.SETTINGS, quiet=True)
    report(tmp_path / "clicked", tmp_path / "report.html", quiet=True)
    page.goto((tmp_path / "report.html").as_uri())
    page.select_option("#use", "override")
    page.locator("#gallery button").nth(2).click()
    before = bar_values(page, "classes")
    image = data_with_script.parent / "source" / page.inner_text("#file")
    page.click("[data-concept=is_red]")
    value = int(page.inner_text("[data-concept=is_red] b") == "✓")
    (result,) = predict(tmp_path / "clicked", image, {"is_red": value}, use="override")
    assert value == (result["uncorrected"]["concepts"]["is_red"] < 0.5)
    assert before == pytest.approx(result["uncorrected"]["probabilities"], abs=1e-5)
    assert bar_values(page, "classes") == pytest.approx(result["probabilities"], abs=1e-5) != before
    assert SCRIPT in page.inner_text("#classes")
    page.click("#reset")
    assert bar_values(page, "classes") == before

    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    (tracked,) = client.search_runs(experiments, "attributes.run_name = 'clicked'")
    copy = client.download_artifacts(tracked.info.run_id, "analyses/report-test.html", str(tmp_path))
    assert (tmp_path / copy).read_bytes() == (tmp_path / "report.html").read_bytes()


@pytest.mark.parametrize(("method", "is_real"), [("joint", False), ("cem", False), ("independent", True)])
def test_every_kind_of_concept_and_head_is_explained_alike(
    page, data_with_script, real_labels, tmp_path, method, is_real
):
    data = real_labels if is_real else data_with_script
    toy.train_here(toy.config(method, {"method.hidden": [8]}), data, tmp_path / "run")
    report(tmp_path / "run", tmp_path / "report.html", data=data, use="override", quiet=True)
    page.goto((tmp_path / "report.html").as_uri())
    image = data.parent / "source" / page.inner_text("#file")

    def assert_agrees_with_predict(corrections):
        (result,) = predict(tmp_path / "run", image, corrections, use="override", explain=True)
        if is_real:
            assert float(page.get_attribute("#prediction", "data-value")) == pytest.approx(result["label"], abs=1e-4)
        assert bar_values(page, "classes") == pytest.approx(result.get("probabilities", {}), abs=1e-5)
        assert bar_values(page, "contributions") == pytest.approx(result["contributions"], abs=1e-4)
        assert page.get_attribute("#next", "data-name") == result["check_next"]

    assert_agrees_with_predict({})
    page.click("[data-concept=tone]:has-text('fresh')")
    assert_agrees_with_predict({"tone": "fresh"})
    page.fill("[data-concept=level]", "12.5")
    page.keyboard.press("Enter")
    assert_agrees_with_predict({"tone": "fresh", "level": 12.5})


@pytest.mark.parametrize(
    ("method", "route", "is_real"),
    [
        ("cem", "classes", False),
        ("joint", "concepts", False),
        ("cem", "concepts", False),
        ("independent", "concepts", True),
    ],
)
def test_evidence_is_weighed_alike(page, data_with_script, real_labels, tmp_path, method, route, is_real):
    data = real_labels if is_real else data_with_script
    toy.train_here(toy.config(method, {"method.hidden": [8], "epochs": 1}), data, run := tmp_path / "run")
    toy.fit_answers(run, data, route=route, costs={"tone": 1.5}, sure=0.6)
    report(run, tmp_path / "report.html", data=data, quiet=True)
    page.goto((tmp_path / "report.html").as_uri())

    def assert_agrees_with_predict(corrections, use="evidence"):
        (result,) = predict(run, data.parent / "source" / page.inner_text("#file"), corrections, use=use, explain=True)
        if is_real:
            assert float(page.get_attribute("#prediction", "data-value")) == pytest.approx(result["label"], abs=1e-4)
        assert bar_values(page, "classes") == pytest.approx(result.get("probabilities", {}), abs=1e-5)
        assert bar_values(page, "contributions") == pytest.approx(result["contributions"], abs=1e-4)
        assert page.get_attribute("#next", "data-name") == (result.get("ask_next") or result.get("check_next") or "")
        assert page.get_attribute("#next", "data-sure") == str(result.get("sure_enough", False)).lower()

    for position in range(3):
        page.locator("#gallery button").nth(position).click()
        assert_agrees_with_predict({})
        page.fill("[data-concept=level]", "12.5")
        page.keyboard.press("Enter")
        assert_agrees_with_predict({"level": 12.5})
    page.click("[data-concept=tone]:has-text('fresh')")
    assert_agrees_with_predict({"tone": "fresh", "level": 12.5})
    page.click("#choices button:text-is('no')")
    assert_agrees_with_predict({"tone": "fresh", "level": 12.5, "is_red": 0})
    page.select_option("#use", "override")
    assert_agrees_with_predict({"tone": "fresh", "level": 12.5, "is_red": 0}, "override")


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    """A run with a group of seven binary concepts, and names that a spreadsheet would run."""
    folder = tmp_path_factory.mktemp("grouped")
    rows = toy.rich_rows()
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
    assert page.inner_text("#tally") == "11 of 11 are unfamiliar or under 95% sure. 0 answered."
    page.locator("#choices input").nth(1).focus()
    page.keyboard.press("Space")
    page.keyboard.press("Enter")
    assert page.evaluate("document.activeElement.closest('#question') !== null")
    page.click("[data-concept=tone]:has-text('=1')")
    page.fill("#choices input", "-2.5")
    page.click("#choices button:text-is('Answer')")
    first = bar_values(page, "classes")
    page.locator("#gallery button").nth(1).click()
    page.click("#choices button:has-text('tell')")
    asked_instead = page.get_attribute("#next", "data-name")
    page.fill("#annotator", "Zoë")
    page.click("text=They are mine")
    page.reload()
    assert page.inner_text("#tally").endswith("2 answered.")
    with page.expect_download() as saving:
        page.click("#save")
    saving.value.save_as(tmp_path / "answers.csv")
    assert ',"=' not in (tmp_path / "answers.csv").read_text()
    results = predict(grouped / "run", photos, answers=tmp_path / "answers.csv", use="evidence", quiet=True)
    shades = {f"has_long_wing_colour::shade {j}": int(j == 1) for j in range(7)}
    assert results[0]["annotator"] == "Zoë"
    assert results[0]["answers"] == {**shades, "tone": '=1+"1"', "level": -2.5}
    assert results[0]["probabilities"] == pytest.approx(first, abs=1e-5)
    assert results[1]["ask_next"] == asked_instead != results[2]["ask_next"] == "has_long_wing_colour"


@pytest.mark.parametrize(("width", "scheme"), [(360, "light"), (1280, "dark")])
def test_an_expert_can_work_in_it(page, grouped, question_page, width, scheme):
    page.set_viewport_size({"width": width, "height": 700})
    page.emulate_media(color_scheme=scheme)
    page.goto(question_page.as_uri())
    wrong = {
        result["image"]
        for result in predict(grouped / "run", data=grouped / "data")
        if result["label"] != result["truth"]
    }
    assert page.inner_text("#tally").startswith(f"{len(wrong)} of 13 are wrong.")
    visited = []
    for _ in wrong:
        visited.append(page.inner_text("#file"))
        page.click("#next-open")
    assert set(visited) == wrong

    page.click("#use-recorded")
    assert page.locator(".chip.changed:not(.sample)").count()
    assert page.is_disabled("#save")
    assert page.inner_text("#tally").endswith(" 0 answered.")
    page.click("#use-recorded")

    chip = page.locator("button.chip").nth(3)
    chip.scroll_into_view_if_needed()
    box = chip.bounding_box()
    belief = chip.locator("small").inner_text()
    states = []
    for _ in range(3):
        page.mouse.click(box["x"] + box["width"] - 3, box["y"] + 5)
        assert chip.bounding_box() == pytest.approx(box, abs=1)
        assert chip.locator("small").inner_text() == belief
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
    assert page.evaluate(f"[document.documentElement, document.querySelector('.quality')].every({FITS_ITS_WIDTH})")
    page.check("#show-maps")
    chip.hover()
    (result,) = predict(grouped / "run", grouped / "source" / page.inner_text("#file"), maps=True)
    shade = page.evaluate(
        "[...map.getContext('2d').getImageData(0, 0, map.width, map.width).data].filter((_, n) => n % 4 == 3)"
    )
    assert shade == pytest.approx(0.75 * 255 * (1 - result["maps"]["has_long_wing_colour::shade 3"].flatten()), abs=2)


def test_a_pi_model_shows_the_audits_suspects_and_annotators(page, data_with_script, tmp_path):
    toy.train_here(toy.config("tram"), data_with_script, tmp_path / "run")
    report(tmp_path / "run", tmp_path / "report.html", data=data_with_script, images=10, quiet=True)
    page.goto((tmp_path / "report.html").as_uri())
    assert "val labels" in page.inner_text("#size")  # a page trains no folds
    found = audit(tmp_path / "run", tmp_path / "audit.csv", data=data_with_script, parallel=1, quiet=True)
    report(tmp_path / "run", tmp_path / "report.html", data=data_with_script, images=10, quiet=True)
    page.goto((tmp_path / "report.html").as_uri())
    with (tmp_path / "audit.csv").open() as file:
        rows = list(csv.DictReader(file))
    disputed = [row["image"] for row in rows if row["label"] != row["suggested"]]
    assert disputed
    assert page.locator(".suspects .file").all_inner_texts() == disputed[:10]
    assert page.eval_on_selector_all(".suspects img", "all => all.every(image => image.naturalWidth >= 18)")
    shown = page.locator(".audit td:first-child").all_inner_texts()
    assert shown == [row["annotator"] for row in sorted(found["annotators"], key=lambda row: row["high"])]
    in_range = f"Between {found['low']:.0f} and {found['high']:.0f} of the {found['count']} train labels"
    assert page.inner_text("#size").startswith(in_range)
    assert page.locator(".audit h2").all_inner_texts() == ["Wrong labels", "Annotators", "Labels to check"]
    confidences = [float(row["confidence"]) for row in rows if row["label"] != row["suggested"]][:10]
    for text, confidence in zip(page.locator(".suggestion").all_inner_texts(), confidences, strict=True):
        assert text.startswith("Probably") == (confidence >= 0.8)
        assert text.endswith(f"({min(confidence, 0.99):.0%})")
    assert SCRIPT in shown
    assert {row["annotator"] for row in rows} == {SCRIPT, "'=1+1", "2", "3"}
    summary = next((tmp_path / "run/analyses").glob("summary-test*.html")).read_text()
    assert page.inner_text("#size") in html.unescape(summary)
    for private in ("data:image", "train/", "=1+1"):
        assert private not in html.unescape(summary)

    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate(f"[document.documentElement, document.querySelector('.annotators')].every({FITS_ITS_WIDTH})")
    assert page.locator("td.confusions").first.bounding_box()["width"] > 300

    shutil.rmtree(tmp_path / "run/stages")
    report(tmp_path / "run", tmp_path / "report.html", data=data_with_script, images=1, quiet=True)
    assert not list((tmp_path / "run/stages").glob("tram-*"))
    page.goto((tmp_path / "report.html").as_uri())
    assert "val labels" in page.inner_text("#size")
    with pytest.raises(UserError, match="is not a report"):
        report(tmp_path / "run", tmp_path / "audit.csv", data=data_with_script)


def test_the_rules_and_the_images_that_most_show_a_concept_are_the_models(data_with_script, page, tmp_path):
    settings = {**toy.FP32, "backbone.frozen": True, "augment": "none", "method.concepts_per_class": 2}
    toy.train_here(toy.config("post-hoc", settings), data_with_script, run := tmp_path / "run")
    report(run, tmp_path / "page.html", data=data_with_script, images=1, quiet=True)
    page.goto((tmp_path / "page.html").as_uri())
    assert page.locator(".rule h4").all_inner_texts() == [SCRIPT, "blue", "green"]
    for rule in page.locator(".rule").all():
        assert len({name.split(":")[0] for name in rule.locator(".term .name").all_inner_texts()}) == 2
    (result,) = predict(run, data_with_script.parent / "source" / page.inner_text("#file"), use="evidence")
    assert chances_by_the_rules(page) == pytest.approx(result["probabilities"], abs=0.01)
    values = {
        result["image"]: result["concepts"]["is_red"] for result in predict(run, data=data_with_script, quiet=True)
    }
    ranked = sorted(values.values())  # some tie in 32 bits
    for end, expected in {"least": ranked[:4], "most": ranked[:-5:-1]}.items():
        shown = page.locator(".extremes").first.locator(f".{end} img").all()
        assert [values[picture.get_attribute("alt")] for picture in shown] == pytest.approx(expected, rel=1e-5)


def test_the_audit_command_on_the_page_works_in_any_folder_and_its_review_is_shown(page, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"backbone.frozen": True, "augment": "none", "epochs": 1}
    toy.train_here(toy.config("baseline", settings), data, tmp_path / "runs/my run")
    report("runs/my run", "page.html", data=data, images=1, quiet=True)
    page.goto((tmp_path / "page.html").as_uri())
    program, *arguments = shlex.split(page.inner_text("#audit-command"))
    assert program == "cbm"
    assert toy.cbm(*arguments, cwd=tmp_path / "runs").returncode == 0

    table = pd.read_csv(path := tmp_path / "runs/audit.csv", dtype=str)
    table.assign(reviewed=table["label"].where(table["spot_check"].notna())).to_csv(path, index=False)
    found = audit("runs/my run", path, data=data, quiet=True)
    report("runs/my run", "page.html", data=data, images=1, quiet=True)
    page.reload()
    assert f"a person's verdicts on {found['reviewed']} random rows" in page.inner_text("#size")


@pytest.fixture(scope="module")
def many_concepts(tmp_path_factory):
    """The page of a head that reads logits. Its concepts are too many to list, most are rare, and one is constant."""
    folder = tmp_path_factory.mktemp("many")
    rows = toy.rich_rows()
    random = np.random.default_rng(0)
    toy.write_table(folder / "source", rows)
    for row in rows:
        is_shown = [toy.CLASSES[j % 3] == row["label"] and random.random() < 0.4 for j in range(12)]
        row |= {f"{('wing', 'tail')[j // 6]}::shade {j}": int(is_shown[j]) for j in range(12)}
        row["webbed"] = 0
        if row["split"] == "test" and row["label"] == "blue":
            row["label"] = "red" if row["image"] < "test/3" else "green"
        elif row["image"] == "test/1.png":
            row["label"] = "blue"  # the one blue image of the test split is green
    data = toy.packed(folder, rows, split="split", concepts=["wing*", "tail*", "tone", "level", "webbed"])
    settings = {**toy.FP32, **toy.CHOOSING_ON_VAL, "backbone.frozen": True, "optimizer.lr": 0.01, "epochs": 6}
    toy.train_here(toy.config("sequential", settings), data, folder / "run")
    report(folder / "run", folder / "page.html", data=data, quiet=True)
    return folder


def test_what_the_page_shows_adds_up_to_the_prediction(page, many_concepts):
    page.goto((many_concepts / "page.html").as_uri())
    assert page.input_value("#use") == "evidence"
    doubted_yeses = 0
    starts = {}

    def assert_adds_up(corrections, use):
        (result,) = predict(
            many_concepts / "run", many_concepts / "source" / page.inner_text("#file"), corrections, use=use
        )
        assert chances_by_the_rules(page) == pytest.approx(result["probabilities"], abs=0.01)
        *parts, total = (parse_number(text) for (text,) in visible_texts(page, "#reasons .bars > div", "output"))
        assert sum(parts) == pytest.approx(total, abs=0.065)
        logits = np.log(list(result["probabilities"].values()))
        assert total == pytest.approx(logits.max() - logits.mean(), abs=0.006)
        assert starts.setdefault((result["label"], use), parts[-1]) == parts[-1]  # so no remainder hides in it

    for position in range(6):
        page.locator("#gallery button").nth(position).click()
        assert_adds_up({}, "evidence")
        points = {
            name: parse_number(text)
            for text, name in visible_texts(page, ".rule[style*='order: 0'] .term", "b", ".name")
        }
        for text, value in visible_texts(page, "#contributions > div", "span", "output"):
            if found := re.fullmatch(r"(.+)\ncounts as (yes|no) \(.+\), (\d+)% likely", text):
                doubted_yeses += found[2] == "yes" and int(found[3]) < 50
                if (of_a_yes := points.get(found[1].replace(": ", "::"))) and parse_number(value):
                    assert (parse_number(value) * of_a_yes > 0) == (found[2] == "yes")
    assert doubted_yeses
    page.click("[data-concept=tone]:has-text('warm')")
    assert_adds_up({"tone": "warm"}, "evidence")
    page.select_option("#use", "override")
    assert_adds_up({"tone": "warm"}, "override")
    page.reload()
    assert page.input_value("#use") == "evidence"


def test_it_names_a_missed_class_and_claims_nothing_of_a_constant_concept(page, many_concepts):
    page.goto((many_concepts / "page.html").as_uri())
    assert "blue (0 of 1 right)" in "".join(page.locator("body > .warning").all_inner_texts())
    assert page.inner_text("#constant").endswith(": webbed.")
    for part in ("#rules", "#extremes", "#reasons", ".quality"):
        assert "shade" in page.inner_text(part)
        assert "webbed" not in page.inner_text(part)


def test_the_summary_has_the_aggregates_and_no_picture_or_image_name(page, many_concepts):
    (summary,) = (many_concepts / "run/analyses").glob("summary-test*.html")
    assert not re.search(r"data:image|test/\d|<script", summary.read_text())
    shown = []
    for path in (summary, many_concepts / "page.html"):
        page.goto(path.as_uri())
        shown.append([page.inner_text(part) for part in (".tiles", ".quality", ".legend", "body > .warning")])
    assert shown[0] == shown[1]


def saved_rows(page):
    """The table that Save gives, without its empty cells."""
    page.click("#save")
    if page.is_visible("#as-text"):
        page.click("#as-text")
    rows = csv.DictReader(page.input_value("#csv").splitlines())
    return [{name: cell for name, cell in row.items() if cell} for row in rows]


@pytest.fixture(scope="module")
def question_page(grouped):
    """A page whose first question is a list to tick."""
    report(grouped / "run", grouped / "questions.html", data=grouped / "data", quiet=True)
    return grouped / "questions.html"


@pytest.mark.parametrize("delay", [0, 400])
def test_a_double_click_answers_one_question(page, question_page, delay):
    page.goto(question_page.as_uri())
    assert page.is_disabled("#answer")
    page.locator("#choices input").first.check()
    page.click("#answer")
    # The second click lands on whichever button of the next question is under the pointer.
    box = page.locator("#choices button:enabled:visible").first.bounding_box()
    page.wait_for_timeout(delay)
    page.mouse.move(box["x"] + 5, box["y"] + 5)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    (row,) = saved_rows(page)
    assert list(row.values())[1:] == list("1000000")


def test_trying_the_recorded_values_never_touches_a_persons_answers(page, question_page):
    page.goto(question_page.as_uri())
    page.click("text=none of these")
    before = saved_rows(page)
    chances = bar_values(page, "classes")
    assert list(before[0].values())[1:] == list("0000000")
    page.click("#use-recorded")
    page.click("[data-concept=tone]:has-text('fresh')")
    page.dblclick("#reset")
    assert bar_values(page, "classes") == chances
    page.reload()
    assert saved_rows(page) == before


def test_each_person_keeps_their_own_answers(page, question_page):
    page.goto(question_page.as_uri())
    page.locator("#gallery button").first.click()
    for name, tone in {"": "cold", "Ana": "fresh", "Ben": "cold"}.items():
        page.locator("#annotator").clear()
        page.locator("#annotator").press_sequentially(name)
        assert page.inner_text("#tally").endswith(" 0 answered.")
        page.click(f"[data-concept=tone]:has-text('{tone}')")
    page.reload()
    page.fill("#annotator", "ana")
    page.locator("#gallery button").first.click()
    assert page.inner_text("[data-concept=tone][aria-pressed=true]").startswith("fresh")
    found = [(row.get("annotator"), row["tone"]) for row in saved_rows(page)]
    assert found == [(None, "cold"), ("Ana", "fresh"), ("Ben", "cold")]


def test_in_a_frame_like_mlflows_answers_count_and_can_be_copied_out(page, grouped, question_page, tmp_path):
    page.set_content("<iframe sandbox='allow-scripts' width=1200 height=700></iframe><textarea></textarea>")
    load = "text => document.querySelector('iframe').src = URL.createObjectURL(new Blob([text], {type: 'text/html'}))"
    page.evaluate(load, question_page.read_text())
    frame = page.frame_locator("iframe")
    frame.locator("#choices input").nth(2).check()
    frame.locator("#answer").click()
    frame.get_by_text("can't tell").click()
    assert frame.locator("#no-storage").is_visible()
    frame.locator("#save").click()
    assert "Copy this text" in frame.locator("#save-status").inner_text()
    frame.locator("#copy").click()
    page.locator("textarea").press("ControlOrMeta+v")
    (table := tmp_path / "answers.csv").write_text(page.input_value("textarea"))
    assert "can't tell" in table.read_text()
    results = predict(grouped / "run", data=grouped / "data", answers=table, quiet=True)
    (result,) = (result for result in results if result["answers"])
    assert result["answers"] == {f"has_long_wing_colour::shade {j}": int(j == 2) for j in range(7)}
    assert f"→ {result['probabilities'][result['label']]:.1%}" in frame.locator("#classes").inner_text()


def test_an_unfamiliar_image_is_marked_and_the_promise_is_kept(page, colours, tmp_path):
    train(data=colours, out=tmp_path / "run", overrides=toy.FROZEN, quiet=True)
    known = min(predict(tmp_path / "run", split="test", quiet=True), key=lambda result: result["unfamiliarity"])
    Image.fromarray((np.indices((16, 16)).sum(0) % 2 * 255).astype(np.uint8)).save(tmp_path / "board.png")
    files = [colours.parent / "source" / known["image"], tmp_path / "board.png"]
    report(tmp_path / "run", tmp_path / "page.html", files, min_accuracy=0.9, quiet=True)
    page.goto((tmp_path / "page.html").as_uri())
    assert "at least 90% of the model's labels are right" in page.inner_text("#promise")
    for position, is_strange in enumerate([False, True]):
        page.locator("#gallery button").nth(position).click()
        assert (page.is_visible("#unfamiliar"), page.is_visible("#abstains")) == (is_strange, is_strange)


def test_a_report_on_findings_shows_the_concepts_pictures(page, tmp_path):
    rows = [{**row, "findings": row["label"].replace("green", "none")} for row in toy.rich_rows()]
    table = toy.write_table(tmp_path / "source", rows)
    pack_table(table, tmp_path / "data", image="image", label="findings", multi_label=True, **toy.ROLES, quiet=True)
    train("sequential", tmp_path / "data", tmp_path / "run", toy.FROZEN, quiet=True)
    report(tmp_path / "run", out=tmp_path / "page.html", quiet=True)
    page.goto((tmp_path / "page.html").as_uri())
    widths = page.eval_on_selector_all(".extremes img", "pictures => pictures.map(one => one.naturalWidth)")
    assert min(widths) > 0


def test_a_report_on_embeddings_names_the_rows(page, tmp_path):
    data = kinds.pack(kinds.leaves(90, 30, 30), tmp_path / "data", label="crop", concepts=["fuzzy", "orange"])
    train(None, data, tmp_path / "run", quiet=True)
    report(tmp_path / "run", out=tmp_path / "page.html", quiet=True)
    page.goto((tmp_path / "page.html").as_uri())
    assert page.locator(".extremes .most small").first.inner_text().startswith("leaf")
