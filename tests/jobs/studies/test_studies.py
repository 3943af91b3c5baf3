"""Every experiment on data, scaled down."""

import json
import statistics

import pytest

import cbm_jobs
import toy
from cbm_jobs.runs.recipe_files import load_config
from cbm_jobs.studies.catalogue import STUDIES

SMALL = {**toy.SETTINGS, "epochs": 1, "checkpoint_seconds": 60, "seeds": 1}
ONE_AT_A_TIME = {"parallel": 1, "cpus_per_worker": 1, "gpus_per_worker": 0, "quiet": True}
ROW_COUNTS = {
    "cub-table": 6,
    "cub-interventions": 4,
    "cub-data-efficiency": 24,
    "cub-probes": 2,
    "traveling-birds": 4,
    "oai-table": 6,
    "oai-interventions": 4,
    "oai-data-efficiency": 16,
    "oai-probes": 3,
    "cifar10h-table": 11,
    "imagenet-table": 11,
    "imagenet-two-step": 4,
    "imagenet-ablation": 3,
}


@pytest.fixture(scope="module")
def knees(tmp_path_factory):
    """Data like OAI: a real label and real concepts."""
    splits = ["train"] * 40 + ["val"] * 10 + ["test"] * 10
    rows = [{"image": f"{n}.png", "label": n % 4, "split": s, "a": n % 4 / 3, "b": n / 7} for n, s in enumerate(splits)]
    return toy.packed(tmp_path_factory.mktemp("knees"), rows, split="split", concepts=["a", "b"], regression=True)


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """Several experiments have models in common. With this folder of stages, each of those is trained once."""
    return tmp_path_factory.mktemp("stages")


@pytest.mark.full
@pytest.mark.parametrize("name", STUDIES)
def test_an_experiment_runs_scaled_down(name, data, knees, stages, tmp_path):
    suitable_data = knees if name.startswith("oai") else data
    result = cbm_jobs.reproduce(name, tmp_path, SMALL, data=suitable_data, stages=stages, **ONE_AT_A_TIME)
    assert (
        len(result["rows"]) == ROW_COUNTS[name] == len((tmp_path / f"analyses/{name}.csv").read_text().splitlines()) - 1
    )
    label_metric = STUDIES[name].benchmark.metrics[0]
    trials = [
        tmp_path / "trials" / trial["name"] for trial in json.loads((tmp_path / "sweep.json").read_text())["trials"]
    ]
    scores = [json.loads((trial / "metrics.json").read_text())["test"] for trial in trials]
    assert [row[label_metric] for row in result["rows"]] == pytest.approx(
        [
            1 - test_scores["accuracy"] if label_metric == "error" else test_scores[label_metric]
            for test_scores in scores
        ]
    )
    methods = [json.loads((trial / "model.json").read_text())["config"]["method"]["name"] for trial in trials]
    assert methods == [load_config(model.recipe, model.settings).method.name for model in STUDIES[name].models]
    assert any(row[f"published_{label_metric}"] for row in result["rows"])
    assert "This is not the paper's setting" in result["summary"]
    assert (tmp_path / f"analyses/{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
def test_a_table_holds_the_scores_of_its_runs_beside_the_published(cbm, data, tmp_path):
    settings = toy.assignments({**SMALL, "seeds": 2})
    done = cbm("reproduce", "cub-probes", "--data", data, "--out", tmp_path, "--parallel", 1, *settings)
    assert "0.199" in done.stdout
    assert "73 images where CUB has 11,788" in done.stdout
    joint, standard = json.loads((tmp_path / "analyses/cub-probes.json").read_text())["rows"]
    errors = [
        1 - json.loads(path.read_text())["test"]["accuracy"] for path in tmp_path.glob("trials/joint*/metrics.json")
    ]
    assert (joint["error"], joint["error_std"]) == pytest.approx((statistics.fmean(errors), statistics.stdev(errors)))
    probes = [json.loads(path.read_text())["layers"] for path in tmp_path.glob("trials/standard*/analyses/*.json")]
    assert [[layer["layer"] for layer in layers] for layers in probes] == [["concept_head"]] * 2
    by_probe = statistics.fmean(layers[0]["test"]["concept_error"] for layers in probes)
    assert standard["concept_error"] == pytest.approx(by_probe)
    assert standard["published_concept_error"] == 0.093


def test_the_list_has_every_experiment(cbm):
    assert json.loads(cbm("reproduce", "--json").stdout).keys() == {
        *ROW_COUNTS,
        "cbm-theory",
        "tram-theory",
        "tram-toy",
    }
