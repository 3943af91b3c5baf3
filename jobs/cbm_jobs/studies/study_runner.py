"""Trains a study's models over its seeds, as a sweep that chooses nothing, and analyses each run."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from cbm_core.config import OPERATIONAL_KEYS, RunConfig, flatten
from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice
from cbm_core.storage.files import Location, PathLike, to_location, write_text
from cbm_distributed.launch.resources import Slots
from cbm_distributed.launch.tasks import Launch, Task
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.probe import probe_analysis
from cbm_jobs.answers.intervene import intervention_analysis
from cbm_jobs.common.tables import as_markdown, merge_std_columns
from cbm_jobs.comparisons.setting_names import format_setting
from cbm_jobs.runs.recipe_files import Recipe
from cbm_jobs.studies.catalogue import BEST_LAYER, CUB, STUDIES, TRAVELING_BIRDS, PaperModel, Study
from cbm_jobs.studies.findings import analysis_name, intervention_options, save_study, summarise_study
from cbm_jobs.studies.results import ExperimentResult
from cbm_jobs.sweeps.checks import TrialChecks
from cbm_jobs.sweeps.folder import open_sweep, refuse_other_sweep, sweep_settings
from cbm_jobs.sweeps.grid import parse_seeds
from cbm_jobs.sweeps.outputs import save_comparisons
from cbm_jobs.sweeps.plan import plan_sentence, plan_training
from cbm_jobs.sweeps.results import TrainingPlan, TrialsFailed
from cbm_jobs.sweeps.runner import TrialRunner
from cbm_jobs.sweeps.trials import PointTrials, Trial, keys_of_other_methods, repeat_for_seeds, without_keys
from cbm_shards.format.dataset import Dataset
from cbm_shards.importers.cub import TRAVELING_FOLDER


class StudyRunner:
    """One study on one data set. `trials` has all its trainings, seed by seed."""

    def __init__(self, name: str, dataset: Dataset, overrides: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        """Check the data and the overrides, and list the trials.

        Args:
            name: A key of `STUDIES`.
            dataset: The data to train on.
            overrides: `seeds`, and config keys for all the models.
            defaults: They replace the config's defaults, so that a stored study resumes as it began.

        Raises:
            UserError: If the data does not suit the study, or an override sets a key that the study varies.
        """
        self.name = name
        self.study = STUDIES[name]
        self.dataset = dataset
        self.overrides = flatten(overrides)
        self._check_data()
        self._trials_by_model = self._list_trials(defaults)
        trials = [trial for _, of_model in self._trials_by_model for trial in of_model]
        self.trials = sorted(trials, key=lambda trial: trial.config.seed)

    def run(
        self, folder: RunFolder, slots: Slots, stages: PathLike | None, dry_run: bool, emit: Emit
    ) -> ExperimentResult | TrainingPlan:
        """Train and analyse what is unfinished, and write the study's table and figure.

        Args:
            folder: The study's folder.
            slots: The resources of one trial, and how many trials run at a time.
            stages: The folder of stages, if it is shared with other sweeps.
            dry_run: Only check the trials, and return the plan.
            emit: Gets progress and notices.

        Raises:
            TrialsFailed: If a trial or its analysis failed, after the table of the others is written.
        """
        settings = sweep_settings({"job": f"reproduce {self.name}"}, self.trials, self.dataset)
        refuse_other_sweep(folder, settings)
        checks = TrialChecks(self.trials, self.dataset, to_location(stages) if stages else folder.store(), emit)
        plan = plan_training(folder, self.trials, slots, stages)
        if dry_run:
            return plan
        document = {"experiment": self.name, "overrides": self.overrides}
        plotted_metric = f"test/{checks.check(self.trials[0].config).metrics[0]}"
        with open_sweep(folder, settings, document, self.trials, plotted_metric, checks, stages, emit):
            emit(Notice(plan_sentence(plan)))
            runner = TrialRunner(folder, checks, slots, emit)
            runner.run(self.trials, analyses=self._missing_analyses(folder))
            save_comparisons(folder, self.trials, self.dataset)
            runs = [(model, [folder.trial(trial.name) for trial in trials]) for model, trials in self._trials_by_model]
            result = summarise_study(self.study, runs, self._departures_from_paper())
            if result["rows"]:
                save_study(folder, self.name, self.study, result)
                write_text(folder.summary, f"{as_markdown(merge_std_columns(result['rows']))}\n{result['summary']}\n")
            if runner.failures:
                raise TrialsFailed(runner.failures, result)
        return result

    def _check_data(self) -> None:
        """Raise unless the data has the splits and the kind of label that the study needs."""
        benchmark = self.study.benchmark
        self.dataset.split("test")
        if ("rmse" in benchmark.metrics) != self.dataset.schema.label.is_real:
            kind = "a real label (--regression)" if "rmse" in benchmark.metrics else "class labels"
            raise UserError(f"{self.name} is for data like {benchmark.name}, with {kind}.")
        needs_val = self.study.policy == "fixed" or any(model.probe == BEST_LAYER for model in self.study.models)
        if needs_val and "val" not in self.dataset.manifest.splits:
            raise UserError(f"{self.name} makes choices on the val split, and the data has none.")

    def _list_trials(self, defaults: Mapping[str, Any]) -> list[tuple[PaperModel, PointTrials]]:
        """Return each of the study's models, with a trial for each of its seeds."""
        models = self.study.models
        fixed = without_keys(self.overrides, ["seeds"])
        if "seed" in fixed:
            raise UserError("An experiment has several seeds. Give their number or a list, such as seeds=[7].")
        for key in fixed.keys() & {key for model in models for key in model.point}:
            raise UserError(f"{self.name} varies {key} itself, so it cannot be overridden.")
        given_seeds = parse_seeds(self.overrides["seeds"]) if "seeds" in self.overrides else None
        recipes = [Recipe(model.recipe, defaults) for model in models]
        trials_by_model = []
        for model, recipe, skipped_keys in zip(models, recipes, keys_of_other_methods(recipes, fixed), strict=True):
            config = recipe.config({**model.settings, **without_keys(fixed, skipped_keys), **model.point})
            point = {key: "all" if value is None else format_setting(value) for key, value in model.point.items()}
            sizes = [
                f"{key.removeprefix('subset.')}={text}" for key, text in point.items() if key.startswith("subset.")
            ]
            trial = Trial(model.recipe, " ".join([model.name, *sizes]), point, config)
            seeds = given_seeds or range(model.seeds or self.study.benchmark.seeds)
            trials_by_model.append((model, repeat_for_seeds([trial], seeds)))
        return trials_by_model

    def _departures_from_paper(self) -> list[str]:
        """Return the overrides that can change a result, and the data's size if it is not the paper's."""
        benchmark = self.study.benchmark
        splits = self.dataset.manifest.splits
        departures = [
            f"{key}={format_setting(value)}" for key, value in self.overrides.items() if key not in OPERATIONAL_KEYS
        ]
        images = sum(splits[name].images for name in benchmark.counted_splits if name in splits)
        if images != benchmark.images:
            noun = "test images" if benchmark.counted_splits == ("test",) else "images"
            departures.append(f"{images:,} {noun} where {benchmark.name} has {benchmark.images:,}")
        if benchmark in (CUB, TRAVELING_BIRDS):  # they have the same numbers of images
            name = self.dataset.image_names(next(iter(splits)))[0].as_py()
            if (is_traveling := name.startswith(TRAVELING_FOLDER)) != (benchmark == TRAVELING_BIRDS):
                departures.append(f"images that are {'' if is_traveling else 'not '}those of TravelingBirds")
        return departures

    def _missing_analyses(self, folder: RunFolder) -> list[Task]:
        """Return a task for each probe or intervention curve that a trial needs and does not have yet."""
        tasks = []
        for model, trials in self._trials_by_model:
            name = analysis_name(self.study, model)
            for trial in trials:
                run = folder.trial(trial.name)
                if name and not (run.analyses / f"{name}.json").is_file():
                    work = partial(_analyse_run, self.study, model, trial.config, run, self.dataset.folder)
                    tasks.append(Task(f"{name} of {trial.name}", work, (trial.name,)))
        return tasks


def _analyse_run(
    study: Study, model: PaperModel, config: RunConfig, run: RunFolder, data: Location, launch: Launch, emit: Emit
) -> None:
    """Measure a finished run's intervention curve, or probe its layers, and save the result in its folder."""
    dataset = Dataset(data)
    if study.kind == "interventions":
        options = intervention_options(study)
        analysis = intervention_analysis(run, config.method, dataset, dataset.schema, options, launch, emit)
    else:
        layer = None if model.probe == BEST_LAYER else model.probe
        analysis = probe_analysis(run.path, dataset, analysis_name(study, model), launch, emit, layer)
    analysis.save(run)
