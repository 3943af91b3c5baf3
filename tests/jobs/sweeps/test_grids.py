"""From a grid to its trials, and the stages that they share."""

import itertools

import pytest
import yaml

from cbm_core import UserError
from cbm_core.config_parsing import parse_overrides
from cbm_core.training.optimization import learning_rate
from cbm_distributed.launch.shared_stages import SharedStages
from cbm_jobs.runs.recipe_files import load_config
from cbm_jobs.sweeps.grid import grid_document, grid_names, load_grid
from cbm_jobs.sweeps.trials import expand_grid


def trials_of(grid, *assignments):
    return expand_grid(load_grid(grid, parse_overrides(assignments))).trials


def shared_stages(grid, *assignments):
    return SharedStages({trial.name: trial.config for trial in trials_of(grid, *assignments)})


@pytest.fixture
def write_grid(tmp_path):
    def write(text):
        (tmp_path / "grid.yaml").write_text(text)
        return tmp_path / "grid.yaml"

    return write


def test_the_cub_grid_is_the_papers():
    expanded = expand_grid(load_grid("cub", {}))
    found = {
        (
            *(round(learning_rate(trial.config, epoch, 1), 8) for epoch in (0, 10, 15, 20, 900)),
            trial.config.optimizer.weight_decay,
        )
        for trial in expanded.trials
    }
    rates = [
        (0.001, 0.001, 0.001, 0.001, 0.001),
        (0.001, 1e-4, 1e-4, 1e-4, 1e-4),
        (0.001, 0.001, 1e-4, 1e-4, 1e-4),
        (0.001, 0.001, 0.001, 1e-4, 1e-4),
        (0.01, 0.01, 0.01, 0.01, 0.01),
        (0.01, 0.001, 0.001, 1e-4, 1e-4),
        (0.01, 0.01, 0.001, 0.001, 1e-4),
        (0.01, 0.01, 0.01, 0.001, 1e-4),
    ]
    assert found == {(*rate, decay) for rate, decay in itertools.product(rates, (4e-4, 4e-5))}
    assert len(expanded.trials) == 16
    assert expanded.retrains == {"cub/joint"}
    assert not any(trial.config.retrain for trial in expanded.trials)
    assert len(trials_of("cub", "recipe=cub/standard")) == 16  # its recipe has a step schedule


def test_the_other_grids_are_the_papers():
    assert [trial.config.optimizer.lr for trial in trials_of("oai")] == [5e-5, 5e-4, 5e-3]
    assert [trial.config.method.concept_weight for trial in trials_of("concept-weight")] == [0.001, 0.01, 0.1, 1]
    points = [
        (trial.config.method.temperature, trial.config.method.distill_weight) for trial in trials_of("distillation")
    ]
    assert points == list(itertools.product([1, 2, 3, 4], [0, 0.25, 0.5, 0.75, 1]))


def test_one_teacher_serves_both_distilled_methods():
    assert shared_stages("distillation").trainings() == {"tower": 1, "distill": 16, "baseline": 1}
    both = shared_stages("distillation", "recipe=[distill,distilled-tram]", "seeds=2", "backbone.frozen=false")
    assert both.trainings() == {"tower": 2, "distill": 32, "baseline": 2, "distilled-tram": 32, "tram": 2}
    assert sorted(len(both.users[stage]) for stage in both.shared) == [4, 4, 4, 4, 32, 32]


def test_frozen_features_are_shared_between_seeds_only_if_pretrained():
    frozen = ["backbone.frozen=true", "seeds=2"]
    assert list(shared_stages("concept-weight", *frozen).shared.values()) == ["stage features"]
    assert len(shared_stages("concept-weight", *frozen, "backbone.pretrained=false").shared) == 2
    assert len(shared_stages("concept-weight", *frozen, "grid.image_size=[64,96,128]").shared) == 3


def test_overrides_pin_an_axis_replace_it_or_add_one():
    assert len(trials_of("distillation", "method.temperature=2")) == 5
    assert len(trials_of("distillation", "grid.method.temperature=[1,5]")) == 10
    assert len(trials_of("distillation", "grid.batch_size=[8,16]", "seeds=[4,7]")) == 80
    assert {trial.config.schedule.name for trial in trials_of("cub", "schedule.name=cosine")} == {"cosine"}
    assert {trial.config.seed for trial in trials_of("oai", "seed=5")} == {5}


def test_an_override_of_seed_or_seeds_replaces_the_other_in_the_file(write_grid):
    assert load_grid(write_grid("recipe: joint\nseeds: 3"), {"seed": 7}).seeds == (7,)
    assert load_grid(write_grid("recipe: joint\nset: {seed: 7}"), {"seeds": 2}).seeds == (0, 1)
    with pytest.raises(UserError, match="Both seed and seeds"):
        load_grid("oai", {"seed": 7, "seeds": 2})


def test_overrides_of_asha_keep_its_other_options(write_grid):
    grid = write_grid("recipe: joint\nasha: {reduction: 2}")
    assert load_grid(grid, {"asha": "true"}).asha.reduction == 2
    assert load_grid(grid, {"asha.grace_epochs": 4}).asha.model_dump() == {"grace_epochs": 4, "reduction": 2}
    assert load_grid(grid, {"asha": "false"}).asha is None


def test_a_users_grid(write_grid, tmp_path):
    (tmp_path / "mine.yaml").write_text("method: {name: joint}\nepochs: 7\n")
    grid = write_grid(
        "recipe: [baseline, mine.yaml]\nset: {backbone: {frozen: true}}\nseeds: 2\n"
        "grid:\n  optimizer: {lr: [1e-3, 1e-2]}\n  method.hidden: [[], [50, 50]]\n"
    )
    found = trials_of(grid)
    assert [trial.name for trial in found[:7]] == [
        *("baseline,lr=0.001,seed=0", "baseline,lr=0.01,seed=0"),
        *(f"mine,lr={lr},hidden={hidden},seed=0" for lr in (0.001, 0.01) for hidden in ("none", "50+50")),
        "baseline,lr=0.001,seed=1",
    ]
    settings = {"backbone.frozen": True, "optimizer.lr": 0.01, "method.hidden": [50, 50], "seed": 1}
    assert found[-1].config == load_config(tmp_path / "mine.yaml", settings)


def test_keys_can_vary_together_and_any_value_gives_a_safe_name(write_grid):
    grid = write_grid(
        "recipe: joint\ngrid:\n  pair:\n  - {method.concept_weight: 1, optimizer.lr: 0.1}\n"
        "  - {method.concept_weight: 2, optimizer.lr: 0.2}\n  backbone.name: [../a/b, .._a_b]\n"
    )
    found = trials_of(grid)
    assert {(trial.config.method.concept_weight, trial.config.optimizer.lr) for trial in found} == {(1, 0.1), (2, 0.2)}
    pinned = trials_of(grid, "optimizer.lr=0.5")
    assert {(trial.config.method.concept_weight, trial.config.optimizer.lr) for trial in pinned} == {(1, 0.5), (2, 0.5)}
    assert len({trial.name for trial in found if "/" not in trial.name}) == 4


@pytest.mark.parametrize("name", grid_names())
def test_the_stored_grid_gives_the_same_trials(name, write_grid):
    grid = load_grid(name, parse_overrides(["epochs=3", "seeds=2", "asha.reduction=2"]))
    again = load_grid(write_grid(yaml.safe_dump(grid_document(grid), sort_keys=False)), {})
    assert expand_grid(again) == expand_grid(grid)
    assert again.asha == grid.asha


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid: {epochs: [1, 2]}", "names no recipe"),
        ("recipe: joint\ngird: {}", "Did you mean 'grid'"),
        ("recipe: joint\nepochs: 3", "under set: or grid:"),
        ("recipe: joint\ngrid: {epochs: 3}", "needs a list"),
        ("recipe: joint\ngrid: {epochs: []}", "needs a list"),
        ("recipe: joint\ngrid: [epochs]", "no dash"),
        ("recipe: joint\ngrid: {epoch: [1, 2]}", "Did you mean 'epochs'"),
        ("recipe: joint\ngrid: {optimizer.lr: [1e-3, 0.001]}", "lr=0.001 twice"),
        ("recipe: joint\ngrid: {log_every: [1, 2]}", "changes no result"),
        ("recipe: joint\ngrid: {epochs: [1, 2]}\nset: {epochs: 3}", "Keep one"),
        ("recipe: joint\ngrid: {epochs: [1], both: [{epochs: 2}]}", "Two axes"),
        ("recipe: joint\ngrid: {seed: [1, 2]}\nseeds: 2", "Both seed and seeds"),
        ("recipe: joint\nseeds: [1, 1]", "given twice"),
        ("recipe: joint\nseeds: 0", "their number"),
        ("recipe: joint\nasha: {reduction: 1}", "asha.reduction"),
        ("recipe: [joint, tram]\ngrid: {method.tower: [1, 2]}", "Unknown config key"),
        ("recipe: joint\nseeds: 5001\ngrid: {epochs: [1, 2]}", "10,002 trials"),
    ],
)
def test_a_mistake_in_a_grid_is_named(write_grid, text, message):
    with pytest.raises(UserError, match=message):
        trials_of(write_grid(text))
