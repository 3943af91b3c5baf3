"""The function behind `cbm report`."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

from cbm_core.answers.answer_file import load_answer_model, weak_answer_model_warning
from cbm_core.answers.evidence import USES
from cbm_core.errors import UserError, check_choice, short_list
from cbm_core.evaluation.confusion import describe_missed_classes, missed_classes
from cbm_core.evaluation.recitation import WORST_FIRST
from cbm_core.events import Emit, Event, Notice
from cbm_core.images.inputs import Images
from cbm_core.inference.engine import NO_PROMISE_FOR_OVERRIDES
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.method import Predictor
from cbm_core.saved.model import SavedModel, load_model
from cbm_core.saved.run_address import find_run
from cbm_core.schema import Schema, schema_for_scoring
from cbm_core.storage.files import Location, is_writable, to_location, write_text
from cbm_core.storage.overwriting import check_replaceable, has_mark
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.evaluation import evaluate_run
from cbm_jobs.analyses.analysis import upload_analyses
from cbm_jobs.analyses.run_data import (
    make_launch,
    open_data_to_score,
    open_feature_store,
    open_run_data,
    warn_if_model_labelled,
    warn_if_trained_on,
)
from cbm_jobs.analyses.worker import MOST_IMAGES_FOR_EXTREMES
from cbm_jobs.common.parameter_types import AnswerUse, Column, DataPath, OutputFile, RunPath, Share, SplitName
from cbm_jobs.common.terminal import terminal
from cbm_jobs.label_noise.judging import Hardware
from cbm_jobs.prediction.image_sources import ImageSource, list_given_images, list_packed_images
from cbm_jobs.reports.audit_section import audit_section
from cbm_jobs.reports.clicking_section import clicking_section
from cbm_jobs.reports.concept_sections import constant_concepts, extremes_section, rules_section, sights_section
from cbm_jobs.reports.curves_section import curves_section
from cbm_jobs.reports.explorer import explorer_data
from cbm_jobs.reports.page import render_page, score_decimals
from cbm_jobs.reports.weak_spots_section import weak_spots_section
from cbm_jobs.runs.constant_guess import warn_if_no_better_than_constant
from cbm_shards.format.annotators import annotator_column
from cbm_shards.format.dataset import Dataset

GENERATOR_TAG = b'<meta name="generator" content="cbm report">'  # marks a file that a report may replace
DEFAULT_SPLIT_IMAGES = 48
MAX_IMAGES = 1000


def report(
    run: RunPath,
    out: OutputFile,
    files: Images = None,
    *,
    use: AnswerUse | None = None,
    min_accuracy: Share | None = None,
    data: DataPath | None = None,
    split: SplitName = "test",
    images: int | None = None,
    annotator: Column | None = None,
    skip_bad_images: bool = False,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> None:
    """Write one self-contained web page about a trained model. Nothing is trained.

    For a concept bottleneck, the page lets people correct concepts and see the label change. For another model, it
    shows the labels that the model doubts. For findings it has neither, and scores each finding. People can also click
    the object's parts in it, for `cbm pack --parts`. A split's page is also kept in the run's analyses/ folder, beside
    a summary without images or names. Only that summary goes to MLflow.

    Args:
        run: A finished run's folder, a sweep's folder for its winner, or an MLflow address such as models:/birds/1.
        out: The HTML file to write. It holds its images, with some from train, and needs no server.
        files: New images or folders to show, in place of a split's images.
        use: How answers about concepts count when the page opens. By default as evidence.
        min_accuracy: Show where the model abstains, so that at least this share of its other labels is right. With
            `use` as evidence, it asks until it is sure enough.
        data: A packed data set. By default, the run's own data.
        split: The split to score and to show.
        images: How many images to show, up to 1,000. By default 48 of a split, or all new images.
        annotator: The privileged column of annotators, if its name does not say so.
        skip_bad_images: List and leave out images that cannot be read.
        workers: How many data-parallel workers score the split. More than one runs on Ray Train.
        cpus_per_worker: The CPU cores of each worker. By default, an equal share of the machine's cores.
        gpus_per_worker: The GPUs of each worker. By default 1 if this machine has a GPU, and otherwise 0.
        quiet: Print only warnings.

    Raises:
        UserError: If `out` exists and is not a report, or new images are given for a model without a bottleneck.
    """
    run = find_run(run)
    if images is not None and not 1 <= images <= MAX_IMAGES:
        raise UserError(f"--images must be from 1 to {MAX_IMAGES:,}, not {images}.")
    if files is not None and (data is not None or split != "test"):
        raise UserError("Give either images, or a split of a packed data set.")
    check_choice("--use", use or "evidence", USES)
    model = load_model(run)
    folder = RunFolder(to_location(run))
    path = to_location(out)
    check_replaceable(path, "a report", partial(has_mark, mark=GENERATOR_TAG))
    is_correctable = isinstance(model.predictor, Correctable)
    if not is_correctable and (files is not None or use == "evidence"):
        raise UserError(
            f"A {model.config.method.name} model has no bottleneck to correct in a page. Use `cbm predict`, or give it "
            f"one with `cbm train post-hoc init_from={run}`."
        )
    has_findings = bool(model.schema.label.findings)
    if files is not None and (has_findings or model.schema.embedding):
        raise UserError("A page of new images needs a model of images with one label. Use `cbm predict --explain`.")
    answers = load_answer_model(model, run) if is_correctable else None
    if min_accuracy is not None and use == "override":
        raise UserError(NO_PROMISE_FOR_OVERRIDES)
    promise = None if min_accuracy is None else model.promise(min_accuracy, with_answers=use == "evidence")
    resources = resolve_resources(workers, cpus_per_worker, gpus_per_worker)

    with terminal(quiet) as show:
        emit = _NoticeCollector(show)
        if answers and (sentence := weak_answer_model_warning(answers, run)):
            emit(Notice(sentence, warning=True))
        parts = _parts_without_images(model, folder)
        parts["promise"] = promise
        if files is None:
            full_dataset, _ = open_run_data(run, data)
            dataset, suffix = open_data_to_score(run, data, split, quiet)  # without images that the model trained on
            launch = make_launch(run, dataset, resources)
            image_count = images or DEFAULT_SPLIT_IMAGES
            schema = schema_for_scoring(model.schema, dataset.schema, model.predictor.predicts_concepts)
            has_audit = model.predictor.predicts_label and not (is_correctable or has_findings)
            column = annotator_column(dataset.schema, annotator) if has_audit else None
            parts |= _score_split(folder, model, dataset, schema, split, launch, emit)
            parts["data"] = full_dataset.folder.name
            parts |= sights_section(folder, dataset, schema, split, launch, emit)
            if sights := parts["sights"]:
                parts["quality"].sort(key=lambda item: WORST_FIRST.index(sights[item[0]]["verdict"]))
            if answers and schema.concepts:
                parts["curves"] = curves_section(folder, model, dataset, split, suffix, answers, launch, emit)
            # The summary ends here, because the later parts name images and people.
            summary: dict[str, Any] = {**parts, "weak_spots": None, "warnings": emit.warnings, "is_summary": True}
            parts["clicking"] = clicking_section(full_dataset)
            if has_audit:
                hardware = Hardware(None, workers, cpus_per_worker, gpus_per_worker)
                audit = audit_section(folder, model, dataset, split, suffix, column, image_count, hardware, emit)
                audit["command"] = _audit_command(folder, full_dataset if data else None, annotator)
                parts["audit"] = audit
                summary["audit"] = {**audit, "suspects": [], "annotators": []}
            elif is_correctable:
                parts["extremes"] = extremes_section(folder, model, dataset, split, launch, emit)
                sources = list_packed_images(Dataset(dataset.folder, schema), split, schema, image_count)
        else:
            sources = _list_new_images(files, model, images, emit)
            warn_if_model_labelled(model.schema, None, emit)
        if answers and not has_findings:
            parts["explorer"] = explorer_data(model, sources, answers, use or "evidence", skip_bad_images, emit)
            parts["explorer"]["promise"] = promise and promise._asdict()
            for concept in parts["explorer"]["concepts"]:
                if sight := parts["sights"].get(concept["name"]):
                    concept["sight"] = sight
        page = render_page(**parts, warnings=emit.warnings, is_summary=False)
        write_text(path, page)
        if files is None and is_writable(folder.path):
            write_text(folder.analyses / f"report-{split}{suffix}.html", page)
            write_text(folder.analyses / f"summary-{split}{suffix}.html", render_page(**summary))
            upload_analyses(folder, show)
        elif files is None:
            show(Notice(f"{run} is read-only, so the page is not kept with it.", warning=True))


class _NoticeCollector:
    """Passes events on, and remembers the warnings for the page, whose readers have not seen the terminal."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._notices: list[Notice] = []

    def __call__(self, event: Event) -> None:
        """Pass `event` on, unless it repeats a notice. That happens because the page's sections share stages."""
        if isinstance(event, Notice):
            if event in self._notices:
                return
            self._notices.append(event)
        self._emit(event)

    @property
    def warnings(self) -> list[str]:
        """The texts of the warnings so far."""
        return [notice.text for notice in self._notices if notice.warning]


def _parts_without_images(model: SavedModel, run: RunFolder) -> dict[str, Any]:
    """Return the template's variables that need only the model, with empty values for all the others."""
    label = model.schema.label
    return {
        "name": run.path.name,
        "target": label.name if model.predictor.predicts_label else "concepts",
        "config": model.config,
        "is_real": label.is_real,
        "has_findings": bool(label.findings),
        "findings": None,
        "embedding": model.schema.embedding,
        "decimals": score_decimals(label),
        "marked": model.schema.model_labelled,
        "constant": constant_concepts(model),
        "has_real_concepts": any(concept.kind == "real" for concept in model.schema.concepts),
        "reads_logits": getattr(model.predictor, "reads_logits", False),
        "rules": rules_section(model),
        "metrics": {},
        "count": 0,
        "quality": [],
        "curves": {},
        "extremes": None,
        "sights": {},
        "clicking": None,
        "most_searched": MOST_IMAGES_FOR_EXTREMES,
        "explorer": None,
        "audit": None,
        "weak_spots": None,
        "promise": None,
    }


def _audit_command(run: RunFolder, data: Dataset | None, annotator: str | None) -> str:
    """Return the `cbm audit` command for this run, with absolute paths so that it works in any folder."""

    def absolute(path: Location) -> str:
        return str(path.absolute() if isinstance(path, Path) else path)

    words = ["cbm", "audit", absolute(run.path), "--out", "audit.csv"]
    if data:
        words += ["--data", absolute(data.folder)]
    if annotator:
        words += ["--annotator", annotator]
    return shlex.join(words)


def _list_new_images(files: Images, model: SavedModel, count: int | None, emit: Emit) -> list[ImageSource]:
    """Return the first `count` of the given images, each name once. Without a count, raise if they are too many."""
    sources, other_files = list_given_images(files, model)
    sources = list({source.name: source for source in sources}.values())  # saved answers are matched by name
    if other_files:
        emit(Notice(f"These files are not images: {short_list(other_files, 3)}."))
    if count is None and len(sources) > MAX_IMAGES:
        raise UserError(
            f"A page holds {MAX_IMAGES:,} images, and these are {len(sources):,}. Name fewer, or set --images."
        )
    if count is not None and count < len(sources):
        emit(Notice(f"The page has the first {count:,} of {len(sources):,} images.", warning=True))
    return sources[:count]


def _score_split(
    run: RunFolder, model: SavedModel, dataset: Dataset, schema: Schema, split: str, launch: Launch, emit: Emit
) -> dict[str, Any]:
    """Score the model on a split, and return the template's variables: the metrics, and the concepts weakest first."""
    count = dataset.split(split).images
    if model.predictor.predicts_concepts:
        warn_if_model_labelled(model.schema, dataset.schema, emit)
    warn_if_trained_on(run.path, model.config, dataset, split, emit)
    reads_features = model.predictor.encoder.is_frozen or type(model.predictor).forward is Predictor.forward
    with open_feature_store(run) as store:
        options: dict[str, Any] = {"store": store, "with_clusters": True} if reads_features else {}
        scores = launch(partial(evaluate_run, run.path, dataset.folder, schema, split, per_class=True, **options), emit)
    warn_if_no_better_than_constant(dataset, split, scores.metrics, emit)
    if scores.per_class and (missed := missed_classes(scores.per_class["label"])):
        emit(Notice(describe_missed_classes(missed, split), warning=True))
    constant = set(constant_concepts(model))
    learnt = [(name, entry) for name, entry in scores.per_concept.items() if name not in constant]
    quality = sorted(learnt, key=lambda item: (item[1].get("auc", 2), -item[1].get("rmse", 0)))
    weak_spots = weak_spots_section(scores, dataset, split)
    scored = {"metrics": scores.metrics, "findings": scores.per_finding, "weak_spots": weak_spots, "quality": quality}
    return {**scored, "split": split, "count": count}
