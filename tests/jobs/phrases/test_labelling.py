"""`cbm concepts`, with tiny models of real architectures, against the scores that `transformers` itself gives."""

import io
import json
import shutil
from unittest.mock import patch

import pandas as pd
import pytest
import torch
from PIL import Image

import cbm_jobs
import toy
from cbm_core import UserError
from cbm_core.images.inputs import read_pixels
from cbm_core.images.resizing import whole_view
from cbm_core.models.encoder import Encoder
from cbm_distributed.worker import features
from cbm_jobs.data.inspect import write_rows
from cbm_jobs.phrases.inputs import read_phrases
from cbm_shards.format.dataset import Dataset
from tiny_models import save_vision_language_model

PHRASES = ["A warm glow", "cold", "spots"]
OPTIONS = {"backbone": "small-cnn", "precision": "fp32", "quiet": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_language_model("siglip", tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def data_copy(data, tmp_path):
    """A copy of the toy data, since labelling stores its embeddings in the data's folder."""
    return shutil.copytree(data, tmp_path / "data")


def rows_of(data):
    write_rows(data, text := io.StringIO())
    return pd.read_csv(io.StringIO(text.getvalue()))


def library_scores(folder, files, phrases):
    """Return the logits (images, phrases) that `transformers` computes with the model in `folder`."""
    import transformers

    model, processor = (
        kind.from_pretrained(folder) for kind in (transformers.AutoModel, transformers.AutoImageProcessor)
    )
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        [text.lower() for text in phrases], padding="max_length", max_length=24, return_tensors="pt"
    )
    pixels = processor([Image.fromarray(whole_view(read_pixels(file), 16)) for file in files], return_tensors="pt")
    with torch.no_grad():
        return pd.DataFrame(model(input_ids=tokens.input_ids, **pixels).logits_per_image.numpy(), columns=phrases)


@pytest.mark.parametrize("kind", ["siglip", pytest.param("clip", marks=pytest.mark.full)])
def test_an_image_gets_yes_where_the_library_scores_it_high(data, data_copy, tmp_path, kind):
    model = save_vision_language_model(kind, tmp_path / kind)
    result = cbm_jobs.label_concepts(data_copy, tmp_path / "out", PHRASES, model=model, keep="*", **OPTIONS)
    before, rows = rows_of(data_copy), rows_of(tmp_path / "out")
    assert rows[list(before)].equals(before)
    scores = library_scores(model, [data.parent / "source" / name for name in rows["image"]], PHRASES)
    train = scores[(rows["split"] == "train") & ~rows["image"].duplicated()]
    z_scores = (scores - train.mean()) / train.std(ddof=0)
    assert ((rows[PHRASES] == (z_scores > 0.5)) | ((z_scores - 0.5).abs() < 1e-3)).all(axis=None)
    assert 0.05 < rows[PHRASES].mean(axis=None) < 0.6
    assert result["kept"] == 3
    assert result["auc"] is None
    assert Dataset(tmp_path / "out").schema.model_labelled == PHRASES


@pytest.mark.full
def test_labelling_resumes_and_other_phrases_pass_no_image_through_the_model(
    data_copy, model, tmp_path, monkeypatch, client
):
    monkeypatch.setattr(features, "BLOCK_SIZE", 32)
    counts = []
    backbone_output = Encoder.backbone_output

    def counting(encoder, image):
        if len(counts) == 1 and not (tmp_path / "go").exists():
            raise KeyboardInterrupt
        counts.append(len(image))
        return backbone_output(encoder, image)

    def label(out, phrases):
        with patch.object(Encoder, "backbone_output", counting):
            return cbm_jobs.label_concepts(data_copy, tmp_path / out, phrases, model=model, keep="*", **OPTIONS)

    with pytest.raises(KeyboardInterrupt):
        label("out", ["a slip"])
    with pytest.raises(UserError, match="Run its `cbm concepts` command again"):
        Dataset(tmp_path / "out")
    (tmp_path / "go").touch()
    first = label("out", PHRASES)
    assert label("out", PHRASES) == first
    with pytest.raises(UserError, match="was made with other phrases"):
        label("out", PHRASES[:2])
    assert label("edited", [*PHRASES[1:], "stripes"])["phrases"][0] == pytest.approx(first["phrases"][1])
    assert counts == [32, 17, 11, 13]
    identity = json.loads((tmp_path / "out/phrases/run.json").read_text())["id"]
    experiment = client.get_experiment_by_name("data").experiment_id
    (tracked,) = client.search_runs([experiment], f"tags.`cbm.run_id` = '{identity}'")
    assert tracked.info.status == "FINISHED"
    assert tracked.data.metrics["phrases/kept"] == 3


@pytest.fixture(scope="module")
def layer(data, model, tmp_path_factory):
    """The folder of a layer that was labelled with a few answers, and the result of labelling it."""
    folder = tmp_path_factory.mktemp("layer")
    answers = pd.DataFrame({"image": ["train/1.png", "train/2.jpg", "test/1.png"], "spots": [1, 0, 1]})
    phrases = {"is_red": "a warm glow", "spots": "spots", "hue": "something blue", "again": "Spots"}
    options = {"model": model, "answers": answers, "keep": ["is_red", "spots"], "stages": folder / "stages", **OPTIONS}
    return folder / "out", cbm_jobs.label_concepts(data, folder / "out", phrases, **options)


def test_peoples_answers_are_kept_and_judge_the_phrases_outside_test(data, layer):
    folder, result = layer
    before, rows = rows_of(data), rows_of(folder)
    summaries = {row["concept"]: row for row in result["phrases"]}
    known = before["is_red"].notna()
    assert rows["is_red"].notna().all()
    assert (rows["is_red"] == before["is_red"])[known].all()
    assert rows.set_index("image")["spots"][["train/1.png", "train/2.jpg", "test/1.png"]].tolist() == [1, 0, 1]
    assert summaries["is_red"]["answers"] == before["image"][known & (before["split"] != "test")].nunique()
    assert summaries["spots"]["answers"] == 2
    assert [summaries[name]["dropped"] for name in ("hue", "again")] == ["class name", "duplicate"]
    assert list(rows) == [*before.columns[:6], "spots", *before.columns[6:]]


@pytest.mark.full
def test_model_labelled_concepts_are_marked_wherever_they_are_shown(data, layer, tmp_path, cbm):
    run, image = tmp_path / "run", data.parent / "source/test/0.jpg"
    settings = toy.assignments({"backbone.frozen": True, "epochs": 1, "method.concepts_per_class": 2})
    commands = [
        ["inspect", layer[0]],
        ["train", "sequential", "--data", layer[0], "--out", run, *settings],
        ["predict", run, image],
    ]
    for command in commands:
        done = cbm(*command)
        assert "The concepts is_red, spots are model-labelled, by tiny" in " ".join((done.stdout + done.stderr).split())
    assert json.loads(cbm("predict", run, image, "--json").stdout)[0]["model_labelled"] == ["is_red", "spots"]
    assert ",model-labelled concept: spots" in cbm("predict", run, image, "--csv").stdout
    cbm_jobs.report(run, page := tmp_path / "page.html", images=1, quiet=True)
    assert page.read_text().count('spots <small class="quiet">model-labelled') == 2
    assert "against that model" in page.read_text()


def test_mistakes_are_refused_before_any_work(data, layer, model, tmp_path):
    cases = [
        (data, ["x" * 30], {}, "reads 24 tokens"),
        (data, ["tone"], {}, "of other kinds: tone"),
        (data, ["spots"], {"keep": "spot"}, "Did you mean 'spots'"),
        (data, [" "], {}, "These are 0"),
        (layer[0], PHRASES, {}, "has model-labelled concepts already"),
    ]
    for source, phrases, options, message in cases:
        with pytest.raises(UserError, match=message):
            cbm_jobs.label_concepts(source, tmp_path / "out", phrases, model=model, **options, **OPTIONS)
    assert not (tmp_path / "out").exists()


def test_the_sheet_reaches_the_answers_and_they_decide_which_phrases_vary(data, layer, model, tmp_path):
    images = sorted(name for name in set(rows_of(data)["image"]) if name.startswith("train"))
    with pd.ExcelWriter(tmp_path / "answers.xlsx") as workbook:
        pd.DataFrame({"image": images[:3], "spots": 1}).to_excel(workbook, sheet_name="draft", index=False)
        final = pd.DataFrame({"image": images, "spots": [0, 1] * 24 + [1], "a rusty kettle": 0})
        final.to_excel(workbook, sheet_name="final", index=False)
    (tmp_path / "phrases.txt").write_text("spots\na rusty kettle\n")
    options = {"answers": tmp_path / "answers.xlsx", "sheet": "final", "stages": layer[0].parent / "stages"}
    result = cbm_jobs.label_concepts(
        data, tmp_path / "out", tmp_path / "phrases.txt", model=model, **options, **OPTIONS
    )
    spots, kettle = result["phrases"]
    assert spots["answers"] == 49
    assert spots["dropped"] is None
    assert kettle["detail"] == "all its 49 answers say no"


@pytest.mark.full
@pytest.mark.long
def test_the_default_model_drops_what_is_true_of_no_bird_or_of_all(real_data, tmp_path):
    birds = real_data / "birds"
    rows = pd.read_csv(birds / "labels.csv").query("split == 'train'").sample(48, random_state=1)
    rows[["image", "split"]].assign(label=["odd", "even"] * 24).to_csv(tmp_path / "labels.csv", index=False)
    roles = {"image": "image", "label": "label", "split": "split"}
    cbm_jobs.pack_table(tmp_path / "labels.csv", tmp_path / "data", root=birds, **roles, quiet=True)
    expected = {"a yellow belly": None, "brown wings": None, "a rusty kettle": "absent", "a bird": "constant"}
    result = cbm_jobs.label_concepts(tmp_path / "data", tmp_path / "out", list(expected), quiet=True)
    assert {row["phrase"]: row["dropped"] for row in result["phrases"]} == expected


def test_phrases_are_read_as_people_save_them(tmp_path):
    (tmp_path / "a.txt").write_bytes(
        "# heads\r\na red,  round crown\r\n\r\n#1 côté \r\na red, round crown".encode("utf-16")
    )
    (tmp_path / "b.csv").write_text("Phrase;Concept;note\na red, round crown;crown::red;x\n#1 côté;;\n")
    (tmp_path / "c.csv").write_text("a red crown\na hooked bill\n")
    texts = ["a red, round crown", "#1 côté"]
    assert read_phrases(tmp_path / "a.txt", None, None, print) == list(zip(texts, texts, strict=True))
    assert read_phrases(tmp_path / "b.csv", None, None, print) == [("crown::red", texts[0]), (texts[1], texts[1])]
    with pytest.raises(UserError, match="no column `phrase`"):
        read_phrases(tmp_path / "c.csv", None, None, print)


@pytest.mark.full
@pytest.mark.long
def test_two_workers_on_ray_give_the_same_layer(model, tmp_path):
    rows = list({row["image"]: row for row in toy.rich_rows(train=300)}.values())
    data = toy.packed(tmp_path, rows, split="split")
    (phrases := tmp_path / "phrases.txt").write_text("\n".join(PHRASES))
    alone = cbm_jobs.label_concepts(
        data, tmp_path / "one", phrases, model=model, keep="*", stages=tmp_path / "s", **OPTIONS
    )
    flags = [
        "--model",
        model,
        "--keep",
        "*",
        "--backbone",
        "small-cnn",
        "--precision",
        "fp32",
        "--workers",
        2,
        "--json",
    ]
    done = toy.cbm("concepts", data, "--phrases", phrases, "--out", tmp_path / "two", *flags)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["phrases"] == [pytest.approx(row, abs=1e-4) for row in alone["phrases"]]
    assert all("learnability" in row for row in alone["phrases"])
    assert rows_of(tmp_path / "one").equals(rows_of(tmp_path / "two"))
