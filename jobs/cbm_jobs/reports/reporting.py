"""`cbm report`."""

import re
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from cbm_core.errors import UserError, check_choice, some
from cbm_core.evaluation.interventions import Curve, Policy
from cbm_core.evaluation.uses import USES
from cbm_core.events import Emit, Event, Notice
from cbm_core.images.inputs import Images
from cbm_core.models.answers import AnswerModel
from cbm_core.models.bottleneck import Correctable
from cbm_core.saved.answers import load_answer_model, stored_answer_model
from cbm_core.saved.model import SavedModel, load_model
from cbm_core.schema import Schema, schema_for_scoring
from cbm_core.storage.files import Location, PathLike, files_in, is_writable, local_copy, locate, read_json, write_text
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.interventions import InterventionOptions
from cbm_distributed.worker.training import evaluate_run
from cbm_jobs.analyses.analysis import (
    data_of,
    deliver_analyses,
    feature_store,
    launch_for,
    warn_if_model_labelled,
    warn_if_trained_on,
)
from cbm_jobs.analyses.intervention import ORDERS, intervention_analysis
from cbm_jobs.inference.image_sources import ImageSource, given_images, packed_images
from cbm_jobs.noise.judging import Hardware
from cbm_jobs.output.terminal import terminal
from cbm_jobs.reports.audit_section import audit_section
from cbm_jobs.reports.concept_sections import extremes_section, rules_section
from cbm_jobs.reports.explorer import explorer
from cbm_jobs.reports.page import render
from cbm_shards.format.annotators import annotator_column
from cbm_shards.format.dataset import Dataset

MARK = b'<meta name="generator" content="cbm report">'
SPLIT_IMAGES = 48
MOST_IMAGES = 1000


def report(
    run: PathLike,
    out: PathLike,
    files: Images = None,
    *,
    use: str | None = None,
    data: PathLike | None = None,
    split: str = "test",
    images: int | None = None,
    annotator: str | None = None,
    skip_bad_images: bool = False,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> None:
    """Write one self-contained page to `out`, of a split or of new `files`. A split's is kept with the run too."""
    if images is not None and not 1 <= images <= MOST_IMAGES:
        raise UserError(f"--images must be from 1 to {MOST_IMAGES:,}, not {images}.")
    if files is not None and (data is not None or split != "test"):
        raise UserError("Give either images, or a split of a packed data set.")
    check_choice("--use", use or "override", USES)
    model, path, folder = load_model(run), locate(out), RunFolder(locate(run))
    _check_destination(path)
    is_correctable = isinstance(model.predictor, Correctable)
    if not is_correctable and (files is not None or use == "evidence"):
        raise UserError(
            f"A {model.config.method.name} model has no bottleneck to correct in a page. Use `cbm predict`, or give it "
            f"one with `cbm train post-hoc init_from={run}`."
        )
    answers = load_answer_model(model, run) if use == "evidence" else stored_answer_model(model, run)
    use = use or ("evidence" if answers and answers.settings.weight else "override")
    resources = resolve_resources(workers, cpus_per_worker, gpus_per_worker)

    with terminal(quiet) as show:
        notices: list[Notice] = []

        def emit(event: Event) -> None:
            if isinstance(event, Notice):
                if event in notices:  # the page's parts share stages
                    return
                notices.append(event)
            show(event)

        parts: dict[str, Any] = {
            "metrics": {},
            "explorer": None,
            "curves": {},
            "audit": None,
            "quality": [],
            "count": 0,
            "rules": rules_section(model),
            "extremes": [],
        }
        if files is None:
            dataset, suffix = data_of(run, data)
            launch, shown = launch_for(run, dataset, resources), images or SPLIT_IMAGES
            schema = schema_for_scoring(model.schema, dataset.schema, model.predictor.predicts_concepts)
            audits = model.predictor.predicts_label and not is_correctable
            column = annotator_column(dataset.schema, annotator) if audits else None
            parts |= _scores(folder, model, dataset, schema, split, launch, emit)
            if audits:
                hardware = Hardware(None, workers, cpus_per_worker, gpus_per_worker)
                parts["audit"] = audit_section(folder, model, dataset, split, suffix, column, shown, hardware, emit)
            elif is_correctable:
                parts["curves"] = (
                    _curves(folder, model, dataset, split, suffix, answers, launch, emit) if schema.concepts else {}
                )
                parts["extremes"] = extremes_section(folder, model, dataset, split, launch, emit)
                sources = packed_images(Dataset(dataset.folder, schema), split, schema.label, shown)
        else:
            sources = _new_images(files, model, images, emit)
            warn_if_model_labelled(model.schema, None, emit)
        if is_correctable:
            parts["explorer"] = explorer(model, sources, answers, use, skip_bad_images, emit)
        page = render(
            name=folder.path.name,
            target=model.schema.label.name if model.predictor.predicts_label else "concepts",
            config=model.config,
            is_real=model.schema.label.is_real,
            marked=model.schema.model_labelled,
            warnings=[notice.text for notice in notices if notice.warning],  # its readers have not seen the terminal
            **parts,
        )
        write_text(path, page)
        if files is None and is_writable(folder.path):
            write_text(folder.analyses / f"report-{split}{suffix}.html", page)
            deliver_analyses(folder, show)
        elif files is None:
            show(Notice(f"{run} is read-only, so the page is not kept with it or in MLflow.", warning=True))


def _new_images(files: Images, model: SavedModel, count: int | None, emit: Emit) -> list[ImageSource]:
    sources, others = given_images(files, model.as_viewed)
    sources = list({source.name: source for source in sources}.values())  # one row of the saved answers for each
    if others:
        emit(Notice(f"These files are not images: {some(others, 3)}."))
    if count is None and len(sources) > MOST_IMAGES:
        raise UserError(
            f"A page holds {MOST_IMAGES:,} images, and these are {len(sources):,}. Name fewer, or set --images."
        )
    if count is not None and count < len(sources):
        emit(Notice(f"The page has the first {count:,} of {len(sources):,} images.", warning=True))
    return sources[:count]


def _scores(
    run: RunFolder, model: SavedModel, dataset: Dataset, schema: Schema, split: str, launch: Launch, emit: Emit
) -> dict[str, Any]:
    count = dataset.split(split).images
    if model.predictor.predicts_concepts:
        warn_if_model_labelled(model.schema, dataset.schema, emit)
    warn_if_trained_on(run.path, model.config, dataset, split, emit)
    with feature_store(run) if isinstance(model.predictor, Correctable) else nullcontext() as store:
        scores = launch(partial(evaluate_run, run.path, dataset.folder, schema, split, store=store), emit)
    quality = sorted(scores.per_concept.items(), key=lambda own: (own[1].get("auc", 2), -own[1].get("rmse", 0)))
    return {"metrics": scores.metrics, "quality": quality, "data": dataset.folder.name, "split": split, "count": count}


def _check_destination(path: Location) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. --out names the page to write, such as report.html.")
    if path.is_file() and path.stat().st_size:
        with local_copy(path) as copy, copy.open("rb") as file:
            if MARK not in file.read(1000):
                raise UserError(f"{path} exists, and is not a report. Choose another --out.")


def _curves(
    run: RunFolder,
    model: SavedModel,
    dataset: Dataset,
    split: str,
    suffix: str,
    answers: AnswerModel | None,
    launch: Launch,
    emit: Emit,
) -> dict[str, Curve]:
    policies: dict[str, Policy] = {"least sure first": "uncertain", "in random order": "random"}
    if all(concept.kind == "real" for concept in model.schema.concepts):
        del policies["least sure first"]
    schema = schema_for_scoring(model.schema, dataset.schema, with_concepts=True)
    options, curves = InterventionOptions("random", split, "zero", ORDERS, seed=0), {}
    for name, policy in policies.items():
        own = replace(options, policy=policy)
        result = intervention_analysis(run, model.config.method, dataset, schema, own, launch, emit).result
        curves[f"recorded values as overrides, {name}"] = result["curve"]
    if result["warning"]:
        emit(Notice("With answers as overrides: " * bool(answers) + result["warning"], warning=True))
    if answers and answers.settings.is_of_people:
        curves |= _curves_of_people(run, split, suffix)
    elif answers:
        own = replace(options, policy="informative", use="evidence", answer_model=answers)
        result = intervention_analysis(run, model.config.method, dataset, schema, own, launch, emit).result
        curves["recorded values as evidence, most informative first"] = result["curve"]
    return curves


def _curves_of_people(run: RunFolder, split: str, suffix: str) -> dict[str, Curve]:
    """As `cbm intervene --answers` last measured them. Recorded values would make overrides look safe."""
    names = re.compile(rf"intervene-\w+-{split}-answers(-evidence)?{re.escape(suffix)}\.json")
    found = [read_json(path) for path in files_in(run.analyses, "intervene-*.json") if names.fullmatch(path.name)]
    if not found:
        return {}
    latest = max(found, key=lambda result: result["points"][0]["time"])
    uses = {"override": "overrides", "evidence": "evidence"}
    return {f"the given answers as {uses[use]}": curve for use, curve in latest["curves"].items()}
