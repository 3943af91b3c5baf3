"""`cbm report`."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from cbm_core.errors import UserError
from cbm_core.evaluation.interventions import Curve, Policy
from cbm_core.events import Emit, Event, Notice
from cbm_core.models.bottleneck import Correctable
from cbm_core.saved.model import SavedModel, load_model
from cbm_core.schema import schema_for_scoring
from cbm_core.storage.files import Location, PathLike, is_writable, local_copy, locate, write_text
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.analyses import InterventionOptions
from cbm_distributed.worker.training import evaluate_run
from cbm_jobs.analyses.analysis import data_of, deliver_analyses, launch_for, warn_if_trained_on
from cbm_jobs.analyses.auditing import annotator_column, judged_rows, ranked_annotators, warn_of_a_poor_judge
from cbm_jobs.analyses.intervention import ORDERS, feature_store, intervention_analysis
from cbm_jobs.output.terminal import terminal
from cbm_jobs.reports.explorer import explorer
from cbm_jobs.reports.page import render
from cbm_jobs.reports.pictures import data_url
from cbm_shards.format.dataset import Dataset
from cbm_shards.images.image_reader import ImageReader

MARK = b'<meta name="generator" content="cbm report">'
MOST_IMAGES = 1000
SUSPECTS_SIDE = 256


def report(
    run: PathLike,
    out: PathLike,
    *,
    data: PathLike | None = None,
    split: str = "test",
    images: int = 48,
    annotator: str | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> None:
    """Write one self-contained page to `out`, and keep a copy with the run and in MLflow."""
    if not 1 <= images <= MOST_IMAGES:
        raise UserError(f"--images must be from 1 to {MOST_IMAGES:,}, not {images}.")
    model, path, folder = load_model(run), locate(out), RunFolder(locate(run))
    _check_destination(path)
    dataset, suffix = data_of(run, data)
    count, predictor = dataset.split(split).images, model.predictor
    schema = schema_for_scoring(model.schema, dataset.schema, predictor.predicts_concepts)
    audits = predictor.predicts_label and not isinstance(predictor, Correctable)
    column = annotator_column(dataset.schema, annotator) if audits else None
    launch = launch_for(run, dataset, resolve_resources(workers, cpus_per_worker, gpus_per_worker))

    with terminal(quiet) as show:
        notices: list[Notice] = []

        def emit(event: Event) -> None:
            if isinstance(event, Notice):
                if event in notices:  # the page's parts share stages
                    return
                notices.append(event)
            show(event)

        warn_if_trained_on(run, model.config, dataset, split, emit)
        with feature_store(folder) if isinstance(predictor, Correctable) else nullcontext() as store:
            scores = launch(partial(evaluate_run, folder.path, dataset.folder, schema, split, store=store), emit)
        parts: dict[str, Any] = {"explorer": None, "curves": {}, "audit": None}
        if isinstance(predictor, Correctable):
            parts["explorer"] = explorer(model, Dataset(dataset.folder, schema), split, images)
            parts["curves"] = _curves(folder, model, dataset, split, launch, emit) if schema.concepts else {}
        elif audits:
            audited = "train" if "train" in dataset.manifest.splits else split
            rows = judged_rows(folder.path, model, dataset, audited, column, launch, emit)
            warn_of_a_poor_judge(rows, schema.label, audited == "train" and not suffix, emit)
            reader = ImageReader(dataset.samples(audited), 1)
            suspects = rows[rows["suggested"] != rows["label"]][:images]
            pictures = [data_url(reader.whole(sample), SUSPECTS_SIDE) for sample in suspects["image"].cat.codes]
            parts["audit"] = {
                "split": audited,
                "count": len(rows),
                "is_real": schema.label.is_real,
                "suspects": suspects.assign(picture=pictures).astype(object).fillna("").to_dict("records"),
                "column": column,
                "annotators": ranked_annotators(rows, schema.label),
            }
        page = render(
            scores.metrics,
            name=folder.path.name,
            target=schema.label.name if predictor.predicts_label else "concepts",
            config=model.config,
            data=dataset.folder.name,
            split=split,
            count=count,
            warnings=[notice.text for notice in notices if notice.warning],  # its readers have not seen the terminal
            quality=sorted(scores.per_concept.items(), key=lambda own: (own[1].get("auc", 2), -own[1].get("rmse", 0))),
            **parts,
        )
        write_text(path, page)
        if is_writable(folder.path):
            write_text(folder.analyses / f"report-{split}{suffix}.html", page)
            deliver_analyses(folder, show)
        else:
            show(Notice(f"{run} is read-only, so the page is not kept with it or in MLflow.", warning=True))


def _check_destination(path: Location) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. --out names the page to write, such as report.html.")
    if path.is_file() and path.stat().st_size:
        with local_copy(path) as copy, copy.open("rb") as file:
            if MARK not in file.read(1000):
                raise UserError(f"{path} exists, and is not a report. Choose another --out.")


def _curves(
    run: RunFolder, model: SavedModel, dataset: Dataset, split: str, launch: Launch, emit: Emit
) -> dict[str, Curve]:
    policies: dict[str, Policy] = {"least sure first": "uncertain", "in random order": "random"}
    if all(concept.kind == "real" for concept in model.schema.concepts):
        del policies["least sure first"]
    schema = schema_for_scoring(model.schema, dataset.schema, with_concepts=True)
    options, curves = InterventionOptions("random", split, "zero", ORDERS, seed=0), {}
    for name, policy in policies.items():
        own = replace(options, policy=policy)
        result = intervention_analysis(run, model.config.method, dataset, schema, own, launch, emit).result
        curves[name] = result["curve"]
    if result["warning"]:
        emit(Notice(result["warning"], warning=True))
    return curves
