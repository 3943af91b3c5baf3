"""Sorts finished runs into groups that differ in the seed alone."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from cbm_core.config import PLUGIN_PREFIX
from cbm_core.errors import UserError, some, suggest
from cbm_core.events import Emit, Notice
from cbm_core.storage.files import digest, locate
from cbm_distributed.run_folder import RunFolder, RunRecord, TrialEntry
from cbm_jobs.comparisons.labels import as_text, short_names
from cbm_jobs.runs.attempts import recorded_settings

DATA = "data.fingerprint"
UNREMARKABLE = {"retrain": False, "privileged.control": "none", "subset.fraction": 1.0}


@dataclass
class Group:
    label: str
    recipe: str
    settings: dict[str, Any]  # all but the seed
    sweep: str | None = None
    runs: dict[int, RunFolder] = field(default_factory=dict)
    chosen: bool = False  # by its sweep, on val
    had_rivals: bool = False  # its sweep has other points of its recipe to choose from

    def metrics(self, split: str) -> dict[str, dict[int, float]]:
        """By seed, each metric that all the runs have."""
        runs = {seed: (run.metrics() or {}).get(split, {}) for seed, run in sorted(self.runs.items())}
        names = [name for name in next(iter(runs.values())) if all(name in run for run in runs.values())]
        return {name: {seed: run[name] for seed, run in runs.items()} for name in names if name != "count"}

    def is_scored_like(self, other: "Group", split: str, metric: str = "") -> bool:
        """Whether both were scored on the same rows. On one data set, `init_from` may have left some out."""
        key = f"{split}/concepts" if metric.startswith("concept") else split
        if key in self.record.scored_on and key in other.record.scored_on:
            return self.record.scored_on[key] == other.record.scored_on[key]
        return bool(self.settings[DATA] == other.settings[DATA])

    @cached_property
    def record(self) -> RunRecord:
        record = next(iter(self.runs.values())).record()
        assert record is not None
        return record


class _Found(NamedTuple):
    run: RunFolder
    sweep: str | None = None
    entry: TrialEntry | None = None
    had_rivals: bool = False


def find_groups(paths: Sequence[str], emit: Emit) -> list[Group]:
    groups: dict[str, Group] = {}
    found = list(_runs(paths, emit))
    records = [record for each in found if (record := each.run.record())]
    for (run, sweep, entry, had_rivals), record in zip(found, records, strict=True):
        settings = recorded_settings(record)
        seed, recipe = settings.pop("seed"), record.recipe or settings["method.name"]
        group = groups.setdefault(digest(settings), Group(entry.label if entry else recipe, recipe, settings, sweep))
        group.chosen |= bool(entry and entry.chosen)
        group.had_rivals |= had_rivals
        if (twin := group.runs.setdefault(seed, run)).path != run.path:
            if twin.metrics() != run.metrics():
                raise UserError(f"{twin.path} and {run.path} have the same settings and seed. Leave one out.")
            emit(Notice(f"{run.path} repeats {twin.path}, and counts once."))
    if not groups:
        raise UserError("None of the trials is finished yet.")

    for recipe in dict.fromkeys(group.recipe for group in groups.values()):
        own = [group for group in groups.values() if group.recipe == recipe]
        if own[0].sweep and all(group.sweep == own[0].sweep for group in own):
            continue  # they keep the names that their sweep gave them
        for method in (methods := dict.fromkeys(group.settings["method.name"] for group in own)):
            family = [group for group in own if group.settings["method.name"] == method]
            _refuse_false_seeds(family)
            _label(family, recipe if len(methods) == 1 else f"{recipe} method={method}")
    if len(names := _data_names(groups.values())) > 1:
        for group in groups.values():
            group.label += f" data={names[group.settings[DATA]]}"
    return list(groups.values())


def only_chosen(groups: Sequence[Group], baseline: Group | None) -> list[Group]:
    for group in groups:
        if group.had_rivals and not any(other.chosen and other.recipe == group.recipe for other in groups):
            raise UserError(
                f"{group.sweep} has chosen no point of {group.recipe}. It must finish, and needs a val split."
            )
    return [group for group in groups if group.chosen or not group.had_rivals or group is baseline]


def find_baseline(groups: Sequence[Group], name: str | None) -> Group | None:
    """By default the `baseline` method, if it is clear which group that is."""
    wanted = name or "baseline"
    found = [group for group in groups if group.label == wanted]
    found = found or [group for group in groups if group.recipe == wanted]  # `averaged` has the baseline's method too
    found = found or [group for group in groups if group.settings["method.name"] == wanted]
    if len(found) > 1 and sum(group.chosen for group in found) == 1:
        found = [group for group in found if group.chosen]
    if len(found) > 1 and len({digest({**group.settings, DATA: None}) for group in found}) == 1:
        found = found[:1]  # the same settings on several data sets, as before and after cleaning
    if name and not found:
        raise UserError(f"No run here is of --baseline {name}. {suggest(name, [group.label for group in groups])}")
    if name and len(found) > 1:
        raise UserError(f"--baseline {name} fits several rows. Name one: {some(repr(g.label) for g in found)}.")
    return found[0] if len(found) == 1 else None


def differing_keys(groups: Sequence[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    differing = [key for key in keys if any(g.settings.get(key) != groups[0].settings.get(key) for g in groups)]
    is_explained = {"backbone.name", "backbone.pretrained", "backbone.norm", "backbone.frozen", "init_from"} & set(
        differing
    )
    # A plug-in that only some use is already named by another key.
    unshared = {
        key for key in differing if key.startswith(PLUGIN_PREFIX) and any(key not in g.settings for g in groups)
    }
    return [key for key in differing if key not in unshared and not (key == "backbone.checksum" and is_explained)]


def _runs(paths: Sequence[str], emit: Emit) -> Iterator[_Found]:
    for path in paths:
        folder = RunFolder(locate(path))
        if (sweep := folder.sweep()) is None or (record := folder.record()) is None:
            yield _Found(_finished_run(folder, path))
            continue
        left_out = defaultdict(list)
        points = Counter(recipe for recipe, _ in {(trial.recipe, trial.label) for trial in sweep.trials})
        for trial in sweep.trials:
            if (run := folder.trial(trial.name)).metrics() is None:
                left_out[_why_unfinished(run)].append(trial.name)
            else:
                yield _Found(run, path, trial, record.settings["job"] == "sweep" and points[trial.recipe] > 1)
        for why, names in left_out.items():
            emit(Notice(f"Left out of {path}, as {why}: {some(names, 4)}", warning=why != "stopped by ASHA"))


def _why_unfinished(run: RunFolder) -> str:
    record = run.record()
    return {"STOPPED": "stopped by ASHA", "FAILED": "failed"}.get(record.status if record else "", "not finished yet")


def _finished_run(run: RunFolder, path: str) -> RunFolder:
    record = run.record()
    if record is None or record.data is None:
        inside = f" For the runs in it, write {path.rstrip('/')}/*." if any(run.path.glob("*/run.json")) else ""
        raise UserError(f"{path} is neither a training run nor a sweep.{inside}")
    if run.metrics() is None:
        raise UserError(f"The run in {path} is not finished. Resume it, or leave it out.")
    return run


def _refuse_false_seeds(family: Sequence[Group]) -> None:
    """A run that shares no seed with the rest of its recipe was most likely meant as one more seed."""
    for group in family:
        others = [other for other in family if other is not group]
        if others and not group.sweep and all(group.runs.keys().isdisjoint(other.runs) for other in others):
            pair = [group, others[0]]
            first, second = (next(iter(each.runs.values())).path for each in pair)
            lines = [
                f"  {key}: {group.settings.get(key)!r} and {others[0].settings.get(key)!r}"
                for key in differing_keys(pair)
            ]
            remedy = "They cannot be averaged. To compare settings, train each with the same seeds."
            raise UserError("\n".join([f"{first} and {second} differ in more than the seed:", *lines, remedy]))


def _data_names(groups: Iterable[Group]) -> dict[str, str]:
    """By fingerprint: as little of each folder's path as tells them apart."""
    paths = {group.settings[DATA]: str(group.record.data).split("/") for group in groups}
    for length in range(1, max(map(len, paths.values())) + 1):
        if len(set((names := {key: "/".join(own[-length:]) for key, own in paths.items()}).values())) == len(paths):
            return names
    return {key: f"{own[-1]}@{key[:6]}" for key, own in paths.items()}  # a folder that was packed anew


def _label(family: Sequence[Group], name: str) -> None:
    keys = [key for key in differing_keys(family) if key != DATA]
    names = short_names(keys)
    for group in family:
        values = {key: group.settings.get(key) for key in keys}
        shown = {key: value for key, value in values.items() if value not in (None, [], UNREMARKABLE.get(key))}
        group.label = " ".join([name, *(f"{names[key]}={as_text(value)}" for key, value in shown.items())])
