"""Parts, verdicts and the concepts' pictures in a real browser."""

import pandas as pd
import pytest

import cbm_jobs
import drawn_birds
import toy

pytestmark = pytest.mark.integration


def click_parts(page, truth):
    """Answer the page's prompts for its current image, as a person would."""
    name = page.get_attribute("#click-picture", "alt")
    for part in drawn_birds.PARTS:
        assert page.inner_text("#click-prompt") == f"Click the {part}."
        if (name, part) in truth.index:
            box = page.locator("#click-picture").bounding_box()
            x, y = truth.loc[name, part] / drawn_birds.SIDE
            page.click("#click-frame", position={"x": x * box["width"], "y": y * box["height"]})
        else:
            page.click("#click-hidden")


def test_clicks_in_one_report_train_the_model_whose_spots_the_next_shows(page, birds_with_parts, tmp_path):
    source = birds_with_parts / "source"
    truth = pd.read_csv(source / "all-parts.csv").set_index(["image", "part"]).sort_index()
    cbm_jobs.train("baseline", drawn_birds.pack(source, tmp_path / "data"), tmp_path / "first", toy.FROZEN, quiet=True)
    cbm_jobs.report(tmp_path / "first", tmp_path / "first.html", quiet=True)
    page.goto((tmp_path / "first.html").as_uri())
    page.fill("#click-names", ", ".join(drawn_birds.PARTS))
    for done in range(8):
        assert page.is_disabled("#click-save") == (done < 3)
        click_parts(page, truth)
        if done == 4:
            page.reload()
    for names in ("crown, wing, tail, ", "crown, wing, tail, b", "crown, wing, tail, belly"):  # a name is retyped
        page.fill("#click-names", names)
    assert page.inner_text("#click-tally").startswith("8 of 10")
    page.dblclick("#click-frame")
    assert page.inner_text("#click-prompt") == "Click the wing."  # it stays unfinished, and so must not be saved
    with page.expect_download() as download:
        page.click("#click-save")
    download.value.save_as(tmp_path / "parts.csv")
    saved = pd.read_csv(tmp_path / "parts.csv").set_index(["image", "part"])
    assert saved.index.get_level_values("image").nunique() == 8
    assert (saved[["x", "y"]] * drawn_birds.SIDE - truth.loc[saved.index]).abs().max().max() < 1

    data = drawn_birds.pack(source, tmp_path / "clicked", tmp_path / "parts.csv")
    settings = {**drawn_birds.SETTINGS, **toy.FP32}
    assert (
        cbm_jobs.train(None, data, tmp_path / "run", settings, quiet=True)["test"]["accuracy"] > 0.7
    )  # chance is 0.125, and hidden tails allow 0.9
    cbm_jobs.report(tmp_path / "run", tmp_path / "second.html", quiet=True)
    page.goto((tmp_path / "second.html").as_uri())
    assert page.inner_text("#click-tally").startswith("8 of 13 images are done")

    results = cbm_jobs.predict(tmp_path / "run", data=data, split="test", quiet=True)
    spots = {result["image"]: result["parts"]["crown"] for result in results}
    names = [button.get_attribute("title") for button in page.locator("#gallery button").all()]
    name = max(names, key=lambda name: spots[name]["probability"])
    page.click(f"#gallery button[title='{name}']")
    page.hover(".chip[data-concept='red crown']")
    mark, frame = (page.locator(selector).bounding_box() for selector in ("#spots .mark:not(.unnamed)", "#spots"))
    shown = [(mark[at] + mark[size] / 2 - frame[at]) / frame[size] for at, size in (("x", "width"), ("y", "height"))]
    assert shown == pytest.approx([spots[name]["x"], spots[name]["y"]], abs=0.01)
    assert shown == pytest.approx(truth.loc[name, "crown"] / drawn_birds.SIDE, abs=0.1)
    assert page.locator(".group", has_text="red crown").locator("canvas").is_visible()
    assert page.locator("#quality tr", has_text="red crown").locator(".verdict").inner_text() == "cannot tell"
    assert "too little evidence" in page.inner_text("#sight")  # eight classes are too few

    page.fill("#search", "WING")
    assert [title.split("\n")[0] for title in page.locator(".extremes:visible h4").all_inner_texts()] == ["blue wing"]
    page.locator(".term a", has_text="purple tail").first.click()
    assert page.inner_text(".extremes:target h4").startswith("purple tail")
    picture = page.locator(".extremes:target img").first
    picture.click()
    assert page.get_attribute("#enlarged img", "src") == picture.get_attribute("src")
    assert page.locator("#enlarged img").bounding_box()["width"] > 4 * picture.bounding_box()["width"]
    page.keyboard.press("Escape")
    assert page.is_hidden("#enlarged")
