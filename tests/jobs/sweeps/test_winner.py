"""Which run a sweep's folder stands for. The tests replace the trials' val scores, and repeat the sweep."""

import json
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import cbm_jobs
import toy
from cbm_core import UserError
from cbm_core.saved.run_address import find_run

TINY = {**toy.SETTINGS, "epochs": 1, "checkpoint_seconds": 60}


@pytest.fixture(autouse=True)
def _empty_figures(monkeypatch):
    """Drawing the figures takes longer than these trials do. Other tests look at them."""
    monkeypatch.setattr(Figure, "savefig", lambda _, path, **options: Path(path).touch())


@pytest.fixture
def winner_with(data, tmp_path):
    """Return a function that gives a grid's trials these val scores, and returns the name of the winner."""

    def find_winner(grid, val_by_trial):
        if not (tmp_path / "sweep.json").exists():
            cbm_jobs.sweep(grid, data, tmp_path, TINY, parallel=1, quiet=True)
        for name, val in val_by_trial.items():
            path = tmp_path / "trials" / name / "metrics.json"
            metrics = json.loads(path.read_text())
            metrics["val"] |= val
            path.write_text(json.dumps(metrics))
        result = cbm_jobs.sweep(grid, data, tmp_path, TINY, parallel=1, quiet=True)
        assert find_run(tmp_path) == result["winner"]
        return Path(result["winner"]).name

    return find_winner


def test_a_grid_of_one_point_stands_for_its_first_seed_and_says_so(cbm, data, tmp_path):
    settings = toy.assignments({**TINY, "recipe": "baseline", "seeds": [4, 2], "optimizer.lr": 0.01})
    arguments = ["sweep", "oai", "--data", data, "--out", tmp_path, "--parallel", 1, *settings]
    assert f"also takes {tmp_path}, which stands for the winner, baseline,seed=4." in cbm(*arguments).stderr
    assert find_run(tmp_path) == str(tmp_path / "trials/baseline,seed=4")

    index = json.loads((tmp_path / "sweep.json").read_text())
    del index["winner"]  # as an earlier release wrote it
    (tmp_path / "sweep.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="winner"):
        find_run(tmp_path)
    assert "2 of 2 are done already" in cbm(*arguments).stderr
    assert find_run(tmp_path) == str(tmp_path / "trials/baseline,seed=4")


@pytest.mark.full
def test_recipes_compete_by_the_mean_of_their_label_metric(winner_with):
    """`sequential` chooses among its points by concept error, which the baseline does not have."""
    grid = {
        "recipe": ["sequential", "baseline"],
        "set": toy.CHOOSING_ON_VAL,
        "grid": {"method.head_lr": [0.1, 0.2]},
        "seeds": 2,
    }
    scores = {f"sequential,head_lr=0.1,seed={seed}": {"accuracy": 0.5} for seed in (0, 1)}
    scores |= {f"sequential,head_lr=0.2,seed={seed}": {"accuracy": 0.6} for seed in (0, 1)}
    scores |= {"baseline,seed=0": {"accuracy": 0.9}, "baseline,seed=1": {"accuracy": 0.2}}
    assert winner_with(grid, scores) == "sequential,head_lr=0.2,seed=0"
    assert winner_with(grid, {"baseline,seed=1": {"accuracy": 0.4}}) == "baseline,seed=0"


def test_in_a_verdict_the_baseline_can_win_and_the_control_cannot(winner_with):
    grid = {"recipe": ["baseline", "tram"], "verdict": True}
    scores = {"baseline,seed=0": {"accuracy": 0.6}, "tram,seed=0": {"accuracy": 0.5}}
    scores["tram,shuffled,seed=0"] = {"accuracy": 1.0}
    assert winner_with(grid, scores) == "baseline,seed=0"
    assert winner_with(grid, {"tram,seed=0": {"accuracy": 0.7}}) == "tram,seed=0"


def test_a_control_on_an_axis_of_the_grid_cannot_win(winner_with):
    grid = {"recipe": "tram", "grid": {"privileged.control": ["shuffle", "none"]}}
    scores = {"tram,control=shuffle,seed=0": {"accuracy": 1.0}, "tram,control=none,seed=0": {"accuracy": 0.5}}
    assert winner_with(grid, scores) == "tram,control=none,seed=0"
