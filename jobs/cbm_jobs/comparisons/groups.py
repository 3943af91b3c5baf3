"""Sorts finished runs into groups that differ in the seed alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cbm_core.errors import UserError, some, suggest
from cbm_core.events import Emit, Notice
from cbm_core.files import digest, local_path
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.comparisons.labels import as_text, short_names
from cbm_jobs.run_attempts import recorded_config

DATA = "data.fingerprint"
UNREMARKABLE = {"retrain": False, "privileged.control": "none", "subset.fraction": 1.0}


@dataclass
class Group:
    label: str
    recipe: str
    settings: dict[str, Any]  # all but the seed
    runs: dict[int, RunFolder] = field(default_factory=dict)
    chosen: bool = False  # by its sweep, on val
    was_searched: bool = False  # its sweep chose a point of its recipe

    def metrics(self, split: str) -> dict[str, dict[int, float]]:
        """By seed, each metric that all the runs have."""
        runs = {seed: (run.metrics() or {}).get(split, {}) for seed, run in sorted(self.runs.items())}
        names = [name for name in next(iter(runs.values())) if all(name in run for run in runs.values())]
        return {name: {seed: run[name] for seed, run in runs.items()} for name in names if name != "count"}


def find_groups(paths: Sequence[str], emit: Emit) -> list[Group]:
    groups: dict[str, Group] = {}
    for run, is_chosen, was_searched in _runs(paths, emit):
        record = run.record()
        assert record is not None
        settings = {**record.settings, **recorded_config(record).identity()}
        seed, recipe = settings.pop("seed"), record.recipe or settings["method.name"]
        group = groups.setdefault(digest(settings), Group(recipe, recipe, settings))
        group.chosen, group.was_searched = group.chosen or is_chosen, group.was_searched or was_searched
        if (twin := group.runs.setdefault(seed, run)).path != run.path:
            if twin.metrics() != run.metrics():
                raise UserError(f"{twin.path} and {run.path} have the same settings and seed. Leave one out.")
            emit(Notice(f"{run.path} repeats {twin.path}, and counts once."))
    if not groups:
        raise UserError("None of the trials is finished yet.")

    families = defaultdict(list)
    for group in groups.values():
        families[group.recipe, group.settings["method.name"]].append(group)
    for (recipe, method), family in families.items():
        has_one_method = sum(recipe == other for other, _ in families) == 1
        _label(family, recipe if has_one_method else f"{recipe} method={method}")
    return list(groups.values())


def find_baseline(groups: Sequence[Group], name: str | None) -> Group | None:
    """By default the `baseline` method, if it is clear which group that is."""
    wanted = name or "baseline"
    found = [group for group in groups if group.label == wanted] or [
        group for group in groups if wanted in (group.recipe, group.settings["method.name"])
    ]
    if len(found) > 1 and sum(group.chosen for group in found) == 1:
        found = [group for group in found if group.chosen]
    if name and not found:
        raise UserError(f"No run here is of --baseline {name}. {suggest(name, [group.label for group in groups])}")
    if name and len(found) > 1:
        raise UserError(f"--baseline {name} fits several rows. Name one: {some(repr(g.label) for g in found)}.")
    return found[0] if len(found) == 1 else None


def differing_keys(groups: Sequence[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    differing = [key for key in keys if any(g.settings.get(key) != groups[0].settings.get(key) for g in groups)]
    is_explained = {"backbone.name", "backbone.pretrained", "backbone.norm", "backbone.frozen"} & set(differing)
    return [key for key in differing if not (key == "backbone.checksum" and is_explained)]


def _runs(paths: Sequence[str], emit: Emit) -> Iterator[tuple[RunFolder, bool, bool]]:
    for path in paths:
        folder = RunFolder(local_path(path))
        if (sweep := folder.sweep()) is None:
            yield _finished_run(folder, path), False, False
            continue
        left_out, searched = [], {trial.recipe for trial in sweep.trials if trial.chosen}
        for trial in sweep.trials:
            if (run := folder.trial(trial.name)).metrics() is None:
                left_out.append(trial.name)
            else:
                yield run, trial.chosen, trial.recipe in searched
        if left_out:
            emit(Notice(f"Left out, as not finished in {path}: {some(left_out, 4)}", warning=True))


def _finished_run(run: RunFolder, path: str) -> RunFolder:
    record = run.record()
    if record is None or record.data is None:
        inside = f" For the runs in it, write {Path(path) / '*'}." if any(run.path.glob("*/run.json")) else ""
        raise UserError(f"{path} is neither a training run nor a sweep.{inside}")
    if run.metrics() is None:
        raise UserError(f"The run in {path} is not finished. Resume it, or leave it out.")
    return run


def _label(family: Sequence[Group], name: str) -> None:
    keys = differing_keys(family)
    seeds = [seed for group in family for seed in group.runs]
    if len(family) > 1 and len(set(seeds)) == len(seeds):  # they look like the seeds of one setting, and are not
        first, second = (next(iter(group.runs.values())).path for group in family[:2])
        pairs = [
            f"  {key}: {family[0].settings.get(key)!r} and {family[1].settings.get(key)!r}"
            for key in differing_keys(family[:2])
        ]
        remedy = "They cannot be averaged. To compare settings, train each with the same seeds."
        raise UserError("\n".join([f"{first} and {second} differ in more than the seed:", *pairs, remedy]))
    names = short_names(keys)
    for group in family:
        values = {key: group.settings.get(key) for key in keys}
        shown = {key: value for key, value in values.items() if value not in (None, [], UNREMARKABLE.get(key))}
        group.label = " ".join([name, *(f"{names[key]}={as_text(value)}" for key, value in shown.items())])
