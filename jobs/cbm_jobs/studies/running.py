"""Trains an experiment's models over its seeds, as a sweep that chooses nothing, and analyses each run."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from cbm_core.config import OPERATIONAL_KEYS, RunConfig, flatten
from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice
from cbm_core.storage.files import Location, PathLike, locate, write_text
from cbm_distributed.launch.resources import Slots
from cbm_distributed.launch.tasks import Launch, Task
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.probe import probe_analysis
from cbm_jobs.answers.intervene import intervention_analysis
from cbm_jobs.common.tables import as_markdown, with_spreads
from cbm_jobs.comparisons.labels import as_text
from cbm_jobs.runs.recipe_files import Recipe
from cbm_jobs.studies.catalogue import BEST_LAYER, Model, Study
from cbm_jobs.studies.findings import analysis_name, findings, intervention_options
from cbm_jobs.sweeps import results
from cbm_jobs.sweeps.checks import Checks
from cbm_jobs.sweeps.folder import opened_sweep, refuse_other_sweep, sweep_settings
from cbm_jobs.sweeps.grid import parse_seeds
from cbm_jobs.sweeps.plan import describe_plan, plan_sentence
from cbm_jobs.sweeps.runner import TrialRunner
from cbm_jobs.sweeps.trials import Trial, unused_keys, with_seeds, without
from cbm_shards.format.dataset import Dataset


class StudyRun:
    def __init__(
        self,
        name: str,
        study: Study,
        dataset: Dataset,
        overrides: Mapping[str, Any],
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.study, self.dataset, self.overrides = name, study, dataset, flatten(overrides)
        self._check_data()
        fixed = without(self.overrides, ["seeds"])
        if "seed" in fixed:
            raise UserError("An experiment has several seeds. Give their number or a list, such as seeds=[7].")
        for key in fixed.keys() & {key for model in study.models for key in model.point}:
            raise UserError(f"{name} varies {key} itself, so it cannot be overridden.")
        given = parse_seeds(self.overrides["seeds"]) if "seeds" in self.overrides else None
        recipes = [Recipe(model.recipe, defaults) for model in study.models]
        self.seeds_of: list[tuple[Model, list[Trial]]] = []
        for model, recipe, unused in zip(study.models, recipes, unused_keys(recipes, fixed), strict=True):
            config = recipe.config({**model.settings, **without(fixed, unused), **model.point})
            point = {key: "all" if value is None else as_text(value) for key, value in model.point.items()}
            sizes = [f"{key.partition('.')[2]}={text}" for key, text in point.items() if key.startswith("subset.")]
            trial = Trial(model.recipe, " ".join([model.name, *sizes]), point, config)
            self.seeds_of.append(
                (model, with_seeds([trial], given or range(model.most_seeds or study.benchmark.seeds)))
            )
        self.trials = sorted((trial for _, own in self.seeds_of for trial in own), key=lambda t: t.config.seed)

    def run(
        self, folder: RunFolder, slots: Slots, stages: PathLike | None, dry_run: bool, emit: Emit
    ) -> dict[str, Any]:
        settings = sweep_settings({"job": f"reproduce {self.name}"}, self.trials, self.dataset)
        refuse_other_sweep(folder, settings)
        checks = Checks(self.trials, self.dataset, locate(stages) if stages else folder.store(), emit)
        plan = describe_plan(folder, self.trials, slots, stages)
        if dry_run:
            return plan
        document = {"experiment": self.name, "overrides": self.overrides}
        metric = f"test/{checks.of(self.trials[0].config).metrics[0]}"
        with opened_sweep(folder, settings, document, self.trials, metric, checks, stages, emit):
            emit(Notice(plan_sentence(plan)))
            runner = TrialRunner(folder, checks, slots, emit)
            runner.run(self.trials, after=self._analyses(folder))
            results.save_comparisons(folder, results.groups_of(folder, self.trials, self.dataset), self.dataset)
            runs = [(model, [folder.trial(trial.name) for trial in own]) for model, own in self.seeds_of]
            analysis = findings(self.name, self.study, runs, self._departures())
            result = dict(analysis.result)
            if result["rows"]:
                analysis.save(folder)
                write_text(folder.summary, f"{as_markdown(with_spreads(result['rows']))}\n{result['summary']}\n")
            if runner.failures:
                raise results.TrialsFailed(runner.failures, result)
        return result

    def _check_data(self) -> None:
        benchmark, splits = self.study.benchmark, self.dataset.manifest.splits
        self.dataset.split("test")
        if ("rmse" in benchmark.metrics) != self.dataset.schema.label.is_real:
            kind = "a real label (--regression)" if "rmse" in benchmark.metrics else "class labels"
            raise UserError(f"{self.name} is for data like {benchmark.name}, with {kind}.")
        if "val" not in splits and (
            self.study.policy == "fixed" or any(m.probe == BEST_LAYER for m in self.study.models)
        ):
            raise UserError(f"{self.name} makes choices on the val split, and the data has none.")

    def _departures(self) -> list[str]:
        benchmark, splits = self.study.benchmark, self.dataset.manifest.splits
        changed = [f"{key}={as_text(value)}" for key, value in self.overrides.items() if key not in OPERATIONAL_KEYS]
        images = sum(splits[name].images for name in benchmark.counted_splits if name in splits)
        noun = "test images" if benchmark.counted_splits == ("test",) else "images"
        other_data = f"{images:,} {noun} where {benchmark.name} has {benchmark.images:,}"
        return [*changed, *([other_data] if images != benchmark.images else [])]

    def _analyses(self, folder: RunFolder) -> Sequence[Task]:
        tasks = []
        for model, trials in self.seeds_of:
            for trial in trials:
                run, name = folder.trial(trial.name), analysis_name(self.study, model)
                if name and not (run.analyses / f"{name}.json").is_file():
                    work = partial(_analyse, self.study, model, trial.config, run, self.dataset.folder)
                    tasks.append(Task(f"{name} of {trial.name}", work, (trial.name,)))
        return tasks


def _analyse(
    study: Study, model: Model, config: RunConfig, run: RunFolder, data: Location, launch: Launch, emit: Emit
) -> None:
    dataset = Dataset(data)
    if study.kind == "interventions":
        options = intervention_options(study)
        analysis = intervention_analysis(run, config.method, dataset, dataset.schema, options, launch, emit)
    else:
        layer = None if model.probe == BEST_LAYER else model.probe
        analysis = probe_analysis(run.path, dataset, analysis_name(study, model), launch, emit, layer)
    analysis.save(run)
