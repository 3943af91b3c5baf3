"""Tasks go to Label Studio, and its full JSON export comes back."""

import base64
import io
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import cbm_jobs
import kinds
import toy
from cbm_core import UserError
from cbm_shards.format.dataset import Dataset


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_tasks(name):
    """Return the tasks, after checking that the config has their variables, controls and choices."""
    tasks = json.loads(Path(f"studio/{name}-tasks.json").read_text())
    config = ElementTree.parse(f"studio/{name}-config.xml").getroot()
    for task in tasks:
        assert {tag.get("value")[1:] for tag in config if tag.get("value", "").startswith("$")} <= set(task["data"])
        for result in task["predictions"][0]["result"]:
            control = config.find(f"*[@name='{result['from_name']}']")
            assert control.tag.lower() == result["type"]
            assert control.get("toName") == result["to_name"]
            choices = [choice.get("value") for choice in list(control) or task["data"].get("cbm_choices", ())]
            assert set(result["value"].get("choices", ())) <= set(choices)
    return tasks


def export(tasks, answer):
    """Write the export after a person has changed the suggestions by `answer`. The last two tasks stay undone."""
    for number, task in enumerate(tasks):
        result = json.loads(json.dumps(task["predictions"][0]["result"]))
        for entry in result:
            answer(task["data"], task["data"]["cbm_columns"][entry["from_name"]], entry["value"])
        annotation = {"id": number, "completed_by": 1, "result": result, "was_cancelled": number == len(tasks) - 2}
        task |= {"id": number, "annotations": [annotation] if number < len(tasks) - 1 else [], "predictions": [number]}
    Path("export.json").write_text(json.dumps(tasks))
    return "export.json"


def test_a_review_of_labels_comes_back():
    rows = toy.colour_rows(150, 0, 0)
    truth = {row["image"]: row["label"] for row in rows}
    toy.write_table(Path("source"), rows)
    table = pd.DataFrame(rows)
    table.loc[:14, "label"] = np.roll(table["label"][:15], 1)
    cbm_jobs.pack_table(table, "data", image="image", label="label", split="split", root="source", quiet=True)
    cbm_jobs.train("baseline", "data", "run", toy.FROZEN, quiet=True)
    cbm_jobs.audit("run", "audit.csv", label_studio="studio", quiet=True)
    tasks = read_tasks("labels")
    first = tasks[0]["data"]
    picture = Image.open(io.BytesIO(base64.b64decode(first["cbm_picture"].partition(",")[2])))
    assert np.array_equal(picture, Image.open(Path("source", first["image"])))
    suggested = pd.read_csv("audit.csv", index_col="image")["suggested"]
    assert all(
        task["predictions"][0]["result"][0]["value"]["choices"] == [suggested[task["data"]["image"]]] for task in tasks
    )

    file = export(tasks, lambda data, _, value: value.update(choices=[truth[data["image"]]]))
    result = cbm_jobs.audit("run", "audit.csv", reviewed=file, quiet=True)
    assert result["reviewed"] >= 98
    assert result["low"] <= 15 <= result["high"]
    changed = cbm_jobs.clean("data", "clean", reviewed=file, quiet=True)["splits"]["train"]["relabelled"]
    assert changed == sum(task["data"]["label"] != truth[task["data"]["image"]] for task in tasks[:-2]) >= 10

    with pytest.raises(UserError, match="no submitted annotation"):
        cbm_jobs.audit("run", "audit.csv", reviewed="studio/labels-tasks.json")
    pd.DataFrame([{**first, "answer_1": "red"}]).to_csv("export.csv")
    with pytest.raises(UserError, match="Export them as JSON"):
        cbm_jobs.audit("run", "audit.csv", reviewed="export.csv")
    Path(file).replace("studio/labels-tasks.json")
    with pytest.raises(UserError, match=r"labels-tasks\.json"):
        cbm_jobs.audit("run", "audit.csv", label_studio="studio")


@pytest.mark.parametrize(("name", "key"), [("findings", "finding_values"), ("concepts", "concept_values")])
def test_a_review_of_findings_or_concepts_comes_back(name, key):
    kinds.pack(kinds.leaves(120, 0, 0), "data", label=kinds.FINDINGS, multi_label=True, concepts=["fuzzy", "crop"])
    cbm_jobs.train(None, "data", "run", quiet=True)
    cbm_jobs.audit("run", "audit.csv", label_studio="studio", quiet=True)
    tasks = read_tasks(name)
    file = export(tasks, lambda data, _, value: value.update(choices=["drop"]))
    assert cbm_jobs.clean("data", "clean", reviewed=file, quiet=True)["splits"]["train"][key] == len(tasks) - 2


def test_the_next_images_come_back_as_concepts_and_as_answers():
    rows = kinds.leaves(120, 30, 30).rename(columns={"fuzzy": "leaf::fuzzy"}).assign(size=lambda rows: rows["e3"] * 2)
    concepts = ["leaf::fuzzy", "grade", "size"]
    partial = rows.copy()
    partial.loc[60:, concepts] = None
    kinds.pack(partial, "data", label="crop", concepts=concepts)
    cbm_jobs.train(None, "data", "run", quiet=True)
    cbm_jobs.label_next("run", "next.csv", images=12, label_studio="studio", quiet=True)
    tasks = read_tasks("next")
    assert [task["data"]["image"] for task in tasks] == pd.read_csv("next.csv")["image"].tolist()
    answers = {"leaf::fuzzy": {"choices": ["yes"]}, "grade": {"choices": ["cannot tell"]}, "size": {"number": 1.5}}
    file = export(tasks, lambda _, column, value: value.update(answers[column]))

    kinds.pack(partial, "more", label="crop", concepts=concepts, image_concepts=file)
    added = Dataset("more").rows("train").to_pandas().query("source_row >= 60")
    assert [concept.name for concept in Dataset("more").schema.concepts] == concepts
    assert added["concept/leaf::fuzzy"].dropna().tolist() == [1] * 10
    assert added["concept/size"].dropna().tolist() == [1.5] * 10
    assert added["concept/grade"].isna().all()
    results = cbm_jobs.predict("run", split="train", answers=file, quiet=True)
    assert [result["answers"] for result in results if result["answers"]] == [{"leaf::fuzzy": 1, "size": 1.5}] * 10
