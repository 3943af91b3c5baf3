"""Sorts finished runs into groups that differ only in the seed, and names the groups."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from cbm_core.config import PLUGIN_PREFIX
from cbm_core.errors import UserError, short_list, suggest
from cbm_core.events import Emit, Notice
from cbm_core.saved.run_address import find_run, is_mlflow_address
from cbm_core.storage.files import json_digest, to_location
from cbm_distributed.run_folder import RunFolder, RunRecord, TrialEntry
from cbm_jobs.comparisons.setting_names import format_setting, short_key_names
from cbm_jobs.runs.attempts import recorded_settings

DATA_KEY = "data.fingerprint"
USUAL_VALUES = {"retrain": False, "privileged.control": "none", "subset.fraction": 1.0}  # left out of a group's label
# A difference in one of these explains a difference in the checksum of the initial weights.
KEYS_OF_INITIAL_WEIGHTS = {"backbone.name", "backbone.pretrained", "backbone.norm", "backbone.frozen", "init_from"}
UNFINISHED_REASONS = {"STOPPED": "stopped by ASHA", "FAILED": "failed"}  # by a trial's status


@dataclass
class RunGroup:
    """Finished runs that differ only in the seed. They are one row of a comparison."""

    label: str
    recipe: str
    settings: dict[str, Any]  # all but the seed
    sweep: str | None = None  # the sweep's folder, if the runs are its trials
    runs: dict[int, RunFolder] = field(default_factory=dict)  # by seed
    chosen: bool = False  # whether its sweep chose it on val
    had_rivals: bool = False  # whether its sweep had other points of this recipe to choose from

    def metrics(self, split: str) -> dict[str, dict[int, float]]:
        """Return each metric that all the runs have on `split`: by its name, and then by seed."""
        by_seed = {seed: (run.metrics() or {}).get(split, {}) for seed, run in sorted(self.runs.items())}
        names = [name for name in next(iter(by_seed.values())) if all(name in scores for scores in by_seed.values())]
        return {name: {seed: scores[name] for seed, scores in by_seed.items()} for name in names if name != "count"}

    def has_same_rows(self, other: "RunGroup", split: str, metric: str = "") -> bool:
        """Return whether this group and `other` were scored by `metric` on the same images and labels of `split`.

        The same data set is not enough, because `init_from` may have left some images out.
        """
        key = f"{split}/concepts" if metric.startswith("concept") else split
        if key in self.record.scored_on and key in other.record.scored_on:
            return self.record.scored_on[key] == other.record.scored_on[key]
        return bool(self.settings[DATA_KEY] == other.settings[DATA_KEY])

    @property
    def first_run(self) -> RunFolder:
        """The run that was added to the group first."""
        return next(iter(self.runs.values()))

    @cached_property
    def record(self) -> RunRecord:
        """The run.json of the first run."""
        record = self.first_run.record()
        assert record is not None
        return record


class _FinishedRun(NamedTuple):
    """A run to compare. If it is a trial, the other fields describe its place in the sweep."""

    run: RunFolder
    sweep: str | None = None
    entry: TrialEntry | None = None
    had_rivals: bool = False


def find_groups(paths: Sequence[str], emit: Emit) -> list[RunGroup]:
    """Read finished runs, and return them in labelled groups that differ only in the seed.

    Args:
        paths: Folders of runs, folders of sweeps, or addresses of models in MLflow.
        emit: Gets a notice of each run that is left out.

    Raises:
        UserError: If no run is finished, or two runs with the same settings and seed have different scores.
    """
    groups: dict[str, RunGroup] = {}  # by the hash of their settings
    for run, sweep, entry, had_rivals in list(_finished_runs(paths, emit)):
        record = run.record()
        assert record is not None
        settings = recorded_settings(record)
        seed = settings.pop("seed")
        recipe = record.recipe or settings["method.name"]
        group = groups.setdefault(
            json_digest(settings), RunGroup(entry.label if entry else recipe, recipe, settings, sweep)
        )
        group.chosen |= bool(entry and entry.chosen)
        group.had_rivals |= had_rivals
        earlier = group.runs.setdefault(seed, run)
        if earlier.path != run.path:
            if earlier.metrics() != run.metrics():
                raise UserError(f"{earlier.path} and {run.path} have the same settings and seed. Leave one out.")
            emit(Notice(f"{run.path} repeats {earlier.path}, and counts once."))
    if not groups:
        raise UserError("None of the trials is finished yet.")
    _label_groups(list(groups.values()))
    return list(groups.values())


def drop_unchosen(groups: Sequence[RunGroup], baseline: RunGroup | None) -> list[RunGroup]:
    """Return the groups without those that lost to another point of their sweep. The `baseline` always stays.

    Raises:
        UserError: If a sweep has not chosen between the points of a recipe.
    """
    for group in groups:
        if group.had_rivals and not any(other.chosen and other.recipe == group.recipe for other in groups):
            raise UserError(
                f"{group.sweep} has chosen no point of {group.recipe}. It must finish, and needs a val split."
            )
    return [group for group in groups if group.chosen or not group.had_rivals or group is baseline]


def find_baseline(groups: Sequence[RunGroup], name: str | None) -> RunGroup | None:
    """Return the group whose label, recipe or method is `name`.

    Without a name, look for "baseline", and return None unless exactly one group fits.

    Raises:
        UserError: If a name is given, and no group or several groups fit it.
    """
    wanted = name or "baseline"
    # The recipe is tried before the method, because the recipe `averaged` has the method `baseline` too.
    matches = (
        [group for group in groups if group.label == wanted]
        or [group for group in groups if group.recipe == wanted]
        or [group for group in groups if group.settings["method.name"] == wanted]
    )
    if len(matches) > 1 and sum(group.chosen for group in matches) == 1:
        matches = [group for group in matches if group.chosen]
    if len(matches) > 1 and len({json_digest({**group.settings, DATA_KEY: None}) for group in matches}) == 1:
        matches = matches[:1]  # the same settings on several data sets, as before and after cleaning
    if name and not matches:
        raise UserError(f"No run here matches --baseline {name}. {suggest(name, [group.label for group in groups])}")
    if name and len(matches) > 1:
        labels = short_list(repr(group.label) for group in matches)
        raise UserError(f"--baseline {name} fits several rows. Name one: {labels}.")
    return matches[0] if len(matches) == 1 else None


def differing_keys(groups: Sequence[RunGroup]) -> list[str]:
    """Return the keys in which the groups' settings differ, without checksums that another key already explains."""
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    differing = [key for key in keys if any(group.settings.get(key) != groups[0].settings.get(key) for group in groups)]
    # If only some groups use a plug-in, another key names it.
    explained = {
        key for key in differing if key.startswith(PLUGIN_PREFIX) and any(key not in group.settings for group in groups)
    }
    if KEYS_OF_INITIAL_WEIGHTS.intersection(differing):
        explained.add("backbone.checksum")
    return [key for key in differing if key not in explained]


def _finished_runs(paths: Sequence[str], emit: Emit) -> Iterator[_FinishedRun]:
    """Yield the run at each path, or every finished trial if the path is a sweep."""
    for path in paths:
        folder = RunFolder(to_location(find_run(path) if is_mlflow_address(path) else path))
        if (sweep := folder.sweep()) is None or (record := folder.record()) is None:
            _check_finished(folder, path)
            yield _FinishedRun(folder)
            continue
        left_out = defaultdict(list)  # the trials' names, by their status
        point_counts = Counter(recipe for recipe, _ in {(trial.recipe, trial.label) for trial in sweep.trials})
        for trial in sweep.trials:
            run = folder.trial(trial.name)
            if run.metrics() is None:
                status = trial_record.status if (trial_record := run.record()) else "RUNNING"
                left_out[status if status in UNFINISHED_REASONS else "RUNNING"].append(trial.name)
            else:
                had_rivals = record.settings["job"] == "sweep" and point_counts[trial.recipe] > 1
                yield _FinishedRun(run, path, trial, had_rivals)
        for status, names in left_out.items():
            reason = UNFINISHED_REASONS.get(status, "not finished yet")
            emit(Notice(f"Left out of {path}, as {reason}: {short_list(names, 4)}", warning=status != "STOPPED"))


def _check_finished(run: RunFolder, path: str) -> None:
    """Raise unless `run` is a finished training run. `path` is what the user called it."""
    record = run.record()
    if record is None and is_mlflow_address(path):
        raise UserError(f"The folder of the run behind {path} is gone or has moved. Give that folder in its place.")
    if record is None or record.data is None:
        hint = f" For the runs in it, write {path.rstrip('/')}/*." if any(run.path.glob("*/run.json")) else ""
        raise UserError(f"{path} is neither a training run nor a sweep.{hint}")
    if run.metrics() is None:
        raise UserError(f"The run in {path} is not finished. Resume it, or leave it out.")


def _label_groups(groups: Sequence[RunGroup]) -> None:
    """Label each group with its recipe, and with the settings and data that distinguish it from the others."""
    for recipe in dict.fromkeys(group.recipe for group in groups):
        of_recipe = [group for group in groups if group.recipe == recipe]
        if of_recipe[0].sweep and all(group.sweep == of_recipe[0].sweep for group in of_recipe):
            continue  # they keep the labels that their sweep gave them
        methods = dict.fromkeys(group.settings["method.name"] for group in of_recipe)
        for method in methods:
            of_method = [group for group in of_recipe if group.settings["method.name"] == method]
            _refuse_seeds_with_other_settings(of_method)
            _label_by_settings(of_method, recipe if len(methods) == 1 else f"{recipe} method={method}")
    data_names = _data_names(groups)
    if len(data_names) > 1:
        for group in groups:
            group.label += f" data={data_names[group.settings[DATA_KEY]]}"


def _refuse_seeds_with_other_settings(groups: Sequence[RunGroup]) -> None:
    """Raise if a group shares no seed with the other groups of its method.

    Such a run was probably meant as one more seed, and got other settings by mistake.
    """
    for group in groups:
        others = [other for other in groups if other is not group]
        if others and not group.sweep and all(group.runs.keys().isdisjoint(other.runs) for other in others):
            other = others[0]
            heading = f"{group.first_run.path} and {other.first_run.path} differ in more than the seed:"
            lines = [
                f"  {key}: {group.settings.get(key)!r} and {other.settings.get(key)!r}"
                for key in differing_keys([group, other])
            ]
            remedy = "They cannot be averaged. To compare settings, train each with the same seeds."
            raise UserError("\n".join([heading, *lines, remedy]))


def _data_names(groups: Iterable[RunGroup]) -> dict[str, str]:
    """Return a name for each data set, by its fingerprint: the shortest end of its path that no other one has."""
    paths = {group.settings[DATA_KEY]: str(group.record.data).split("/") for group in groups}
    for length in range(1, max(map(len, paths.values())) + 1):
        names = {fingerprint: "/".join(parts[-length:]) for fingerprint, parts in paths.items()}
        if len(set(names.values())) == len(paths):
            return names
    # Two data sets were packed to the same folder, one after the other.
    return {fingerprint: f"{parts[-1]}@{fingerprint[:6]}" for fingerprint, parts in paths.items()}


def _label_by_settings(groups: Sequence[RunGroup], prefix: str) -> None:
    """Set each group's label to `prefix`, followed by its values of the keys in which the groups differ."""
    keys = [key for key in differing_keys(groups) if key != DATA_KEY]
    names = short_key_names(keys)
    for group in groups:
        values = {key: group.settings.get(key) for key in keys}
        shown = {key: value for key, value in values.items() if value not in (None, [], USUAL_VALUES.get(key))}
        group.label = " ".join([prefix, *(f"{names[key]}={format_setting(value)}" for key, value in shown.items())])
