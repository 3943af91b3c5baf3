"""The job behind `cbm concepts`, which turns phrases into model-labelled concepts."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal

import pandas as pd

from cbm_core.config import BackboneConfig, RunConfig
from cbm_core.errors import UserError, short_list, suggest
from cbm_core.events import Emit, Notice
from cbm_core.images.inputs import is_path
from cbm_core.models.backbones import TRANSFORMERS_PREFIX
from cbm_core.models.pretrained import store_pretrained_weights
from cbm_core.phrases.screening import FEWEST_IMAGES
from cbm_core.phrases.vision_language import VisionLanguageModel
from cbm_core.saved.model import create_method
from cbm_core.storage.files import Location, PathLike, as_name_list, is_writable, json_digest, read_json, to_location
from cbm_distributed.launch.launcher import launcher_for
from cbm_distributed.launch.resources import Resources, is_on_cluster, resolve_resources
from cbm_distributed.launch.shared_storage import run_after_checking_markers, storage_markers
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.analysis import Analysis
from cbm_jobs.common import plots
from cbm_jobs.common.parameter_types import DataPath, Glob, InputFile, Name, OutputFolder, Shown
from cbm_jobs.common.terminal import terminal
from cbm_jobs.phrases.concept_layers import write_concept_layer
from cbm_jobs.phrases.inputs import Phrase, Phrases, read_known_answers, read_phrases
from cbm_jobs.phrases.labeller import PhraseLabeller, texts_to_embed
from cbm_jobs.phrases.results import LabellingResult, PhraseSummary
from cbm_jobs.phrases.worker import FeaturePass, store_features
from cbm_jobs.runs import run_records
from cbm_jobs.runs.recipe_files import load_config
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.manifest import MANIFEST, PHRASES
from cbm_shards.format.samples import Features
from cbm_shards.packing.destination import check_destination
from cbm_shards.packing.layers import path_from_layer
from cbm_shards.problems import bullet_list
from cbm_shards.tables.table_files import TableFile, is_workbook

DEFAULT_MODEL = "google/siglip2-base-patch16-224"
POOR_AUC = 0.6  # a phrase below it draws a warning
FEWEST_ANSWERS_TO_WARN = 20
RESUME_HINT = "The same command goes on from the images that are done."


def label_concepts(
    data: DataPath,
    out: OutputFolder,
    phrases: InputFile | Phrases,
    *,
    model: Annotated[PathLike, Shown("NAME")] = DEFAULT_MODEL,
    answers: InputFile | pd.DataFrame | None = None,
    keep: Glob | Sequence[Glob] = (),
    backbone: Annotated[str, Shown("NAME")] | None = None,
    stages: OutputFolder | None = None,
    precision: Literal["fastest", "auto", "bf16", "fp16", "fp32"] = "fastest",
    sheet: Name | None = None,
    encoding: Name | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> LabellingResult:
    """Let a vision-language model answer each phrase with yes or no for every image, and store these as concepts.

    Phrases that would make poor concepts are dropped. The same call again resumes an interrupted one. In Python,
    `phrases` may also be a list, or a dict from the concepts' names to their phrases, and `answers` a DataFrame.

    Args:
        data: A packed data set.
        out: A new folder for the layer of concepts. It refers to the images of `data`, and copies none.
        phrases: A .txt file with one phrase on each line, or a table with a column "phrase". A column "concept" can
            give the concepts other names.
        model: A CLIP or SigLIP model, by its name on the Hugging Face Hub or its folder. By default, SigLIP 2 base
            (google/siglip2-base-patch16-224).
        answers: A table of images, with people's answers about their concepts. The answers check the phrases, and set
            the score at which no turns into yes.
        keep: Never drop the phrases or concepts that match this pattern.
        backbone: The backbone that must be able to learn the phrases. By default, ResNet-18.
        stages: The folder that stores the embeddings, for later calls to reuse. By default, the folder "stages" in
            `data`.
        precision: The number format for reading the images. By default, the fastest that the hardware has.
        sheet: The sheet to read in a workbook, if several sheets have the needed columns.
        encoding: The encoding of the files, such as cp1250, if the detected one is wrong.
        workers: The number of data-parallel workers. More than one runs on Ray Train.
        cpus_per_worker: The CPU cores of each worker. By default, an equal share of the machine's cores.
        gpus_per_worker: The GPUs of each worker. By default 1 if this machine has a GPU, and otherwise 0.
        quiet: Show only warnings.

    Returns:
        Each phrase's share of yes and its agreement with the answers, or the reason why it was dropped.

    Raises:
        UserError: If every phrase is dropped, the model cannot be loaded, or `out` was made with other settings.
    """
    dataset = Dataset(data)
    dataset.schema.require_images("Labelling by phrases")
    folder = to_location(out)
    model_name = str(model)
    path_from_layer(dataset.location(dataset.split("train").index), folder)  # raises now if a layer there is impossible
    dataset.verify(checksums=False)
    if dataset.schema.model_labelled:
        raise UserError(f"{data} has model-labelled concepts already. Give all the phrases, and the data without them.")
    resources = resolve_resources(workers, cpus_per_worker, gpus_per_worker)
    run = RunFolder(folder / PHRASES)
    has_begun = run.record() is not None or (run.path.is_dir() and list(folder.iterdir()) == [run.path])
    if not has_begun:
        check_destination(folder)
    learner = _frozen_backbone_config(backbone or BackboneConfig().name, precision)
    store = to_location(stages) if stages else _default_store(dataset, run)

    with terminal(quiet) as emit:
        # The sheet goes to each file that is a workbook. If neither is one, reading the phrases refuses it.
        answers_sheet = sheet if answers is not None and is_workbook(answers) else None
        are_phrases_in_workbook = is_path(phrases) and is_workbook(str(phrases))
        phrases_sheet = sheet if are_phrases_in_workbook or not answers_sheet else None
        phrase_list = read_phrases(phrases, phrases_sheet, encoding, emit)
        protected = _matching_positions(phrase_list, as_name_list(keep))
        answers_file = None if answers is None else TableFile(answers, answers_sheet, encoding)
        known_answers = read_known_answers(dataset, [phrase.concept for phrase in phrase_list], answers_file, emit)
        settings = {
            "model": model_name,
            "backbone": learner.backbone.name,
            "precision": precision,
            "keep": as_name_list(keep),
            "phrases": json_digest(phrase_list),
            "answers": json_digest(known_answers.to_csv()),
            "data.fingerprint": dataset.manifest.fingerprint,
        }

        is_finished = partial(_is_finished, run, settings, store)
        loaded = None if is_finished() else _load_and_check_models(model_name, phrase_list, learner, dataset)

        def start_run() -> None:
            if is_finished():
                return
            record = run.record()
            if record is None or record.settings != settings:  # no work is lost, since the embeddings are stored
                record = run_records.new_record(run, dataset.folder.name, settings)
            run_records.mark_started(run, record.model_copy(update={"name": folder.name}), settings)

        with run_records.opened_run(run, start_run, emit, resuming=RESUME_HINT):
            if loaded is None or is_finished():  # another process may have finished it in the meantime
                emit(Notice(f"{out} is already finished."))
            else:
                passes = _plan_passes(dataset, model_name, loaded.image_size, learner, emit)
                images = sum(split.images for split in dataset.manifest.stored_splits.values())
                text = f"Scoring {images:,} images against {len(phrase_list):,} phrases with {model_name}: {resources}."
                emit(Notice(text))
                text_embeddings = loaded.embed(texts_to_embed(phrase_list, dataset), store, emit)
                image_embeddings, learner_features = _embed_images(passes, dataset, store, resources, emit)
                labeller = PhraseLabeller(dataset, loaded, image_embeddings, text_embeddings, known_answers)
                summaries = labeller.summarise(phrase_list, learner_features, protected)
                _analysis(summaries, model_name, folder.name).save(run)
                _report_poor_phrases(summaries, emit)
                kept = [position for position, summary in enumerate(summaries) if not summary["dropped"]]
                names = [phrase_list[position].concept for position in kept]
                values_of = partial(labeller.label_images, kept)
                write_concept_layer(dataset, folder, names, _short_model_name(model_name), values_of)
    stored = read_json(run.analyses / "phrases.json")
    return {"model": stored["model"], "kept": stored["kept"], "auc": stored["auc"], "phrases": stored["phrases"]}


def _is_finished(run: RunFolder, settings: dict[str, Any], store: Location) -> bool:
    """Return True if the layer is complete. Raise a `UserError` if it is, but was made with other `settings`."""
    record = run.record()
    if record is None or not (run.path.parent / MANIFEST).is_file():
        return False
    if changed := [key for key in settings if record.settings.get(key) != settings[key]]:
        raise UserError(
            f"{run.path.parent} was made with other {short_list(changed)}, and runs may have been trained on it. "
            f"Remove it, or choose another --out. The images' embeddings in {store} are used again."
        )
    return True


def _frozen_backbone_config(backbone: str, precision: str, **more_keys: Any) -> RunConfig:
    """Return the config that `cbm train` has for this frozen `backbone`, so that the two share their features."""
    keys = {"backbone.name": backbone, "backbone.frozen": True, "augment": "none", "precision": precision}
    return load_config("baseline", keys | more_keys)


def _default_store(dataset: Dataset, run: RunFolder) -> Location:
    """Return the folder for the embeddings: beside the images, where later calls find it, unless that is read-only."""
    images_folder = dataset.base or dataset.folder
    return (images_folder if is_writable(images_folder) else run.path) / "stages"


def _short_model_name(model: str) -> str:
    """Return the name to show and to store for `model`. Of a local folder, that is only the last part of its path."""
    return Path(model).resolve().name if Path(model).is_dir() else model


def _matching_positions(phrases: Sequence[Phrase], patterns: Sequence[str]) -> set[int]:
    """Return the positions of the phrases whose text or concept matches a pattern. Raise if one matches nothing."""
    positions = set()
    for pattern in patterns:
        matching = {
            position
            for position, phrase in enumerate(phrases)
            if any(name == pattern or fnmatchcase(name, pattern) for name in (phrase.concept, phrase.text))
        }
        if not matching:
            hint = suggest(pattern, (phrase.text for phrase in phrases))
            raise UserError(f"--keep {pattern!r} matches no phrase. {hint}")
        positions |= matching
    return positions


def _load_and_check_models(
    name: str, phrases: Sequence[Phrase], learner: RunConfig, dataset: Dataset
) -> VisionLanguageModel:
    """Return the vision-language model. Also build the learner, so that any mistake shows before an image is read."""
    create_method(learner, dataset.schema, fetch_weights=dataset.split("train").images >= FEWEST_IMAGES)
    model = VisionLanguageModel(name)
    model.check_lengths([phrase.text for phrase in phrases])
    return model


def _plan_passes(dataset: Dataset, model: str, image_size: int, learner: RunConfig, emit: Emit) -> list[FeaturePass]:
    """Return the pass of `model`'s image encoder over all images and, if train is large enough, the learner's."""
    source = str(Path(model).resolve()) if Path(model).is_dir() else model  # workers have another working directory
    config = _frozen_backbone_config(TRANSFORMERS_PREFIX + source, learner.precision, image_size=image_size)
    passes = [FeaturePass(config, list(dataset.parts()))]
    if dataset.split("train").images >= FEWEST_IMAGES:
        passes.append(FeaturePass(learner, ["train"]))
    else:
        text = f"With under {FEWEST_IMAGES} training images, phrases are not checked by correlations."
        emit(Notice(text, warning=True))
    return passes


def _embed_images(
    passes: Sequence[FeaturePass], dataset: Dataset, store: Location, resources: Resources, emit: Emit
) -> tuple[dict[str, Features], Features | None]:
    """Run `passes` on the workers. Return each part's embeddings, and the learner's features of train if it ran."""
    if is_on_cluster():
        for config, _ in passes:
            store_pretrained_weights(config, store)
    with storage_markers(dataset.folder, store) as marks:
        job = partial(run_after_checking_markers, marks, partial(store_features, passes, dataset.folder, store))
        of_model, *of_learner = launcher_for(resources).run(job, emit)
    embeddings = {part: stored.read() for part, stored in of_model.items()}
    return embeddings, of_learner[0]["train"].read() if of_learner else None


def _analysis(summaries: list[PhraseSummary], model: str, title: str) -> Analysis:
    """Return what is stored about the phrases: the job's result, its table, and a bar chart of the kept ones."""
    kept = [summary for summary in summaries if not summary["dropped"]]
    aucs = [summary["auc"] for summary in kept if "auc" in summary]
    mean_auc = fmean(aucs) if aucs else None
    result = {"model": _short_model_name(model), "kept": len(kept), "auc": mean_auc, "phrases": summaries}
    plot = partial(
        plots.bar_chart, kept or summaries, "concept", ["yes", "learnability", "auc"], f"{title}: model-labelled"
    )
    return Analysis("phrases", result, summaries, [{"kept": float(len(kept)), "auc": mean_auc}], plot)


def _report_poor_phrases(summaries: Sequence[PhraseSummary], emit: Emit) -> None:
    """Warn of the phrases that are dropped or that disagree with people's answers. Raise if all are dropped."""
    if dropped := [f"{row['phrase']}: {row['dropped']}, since {row['detail']}" for row in summaries if row["dropped"]]:
        text = bullet_list(
            f"{len(dropped):,} of {len(summaries):,} phrases are dropped, unless --keep names them", dropped
        )
        if len(dropped) == len(summaries):
            raise UserError(text)
        emit(Notice(text, warning=True))
    checked = [row for row in summaries if not row["dropped"] and row.get("answers", 0) >= FEWEST_ANSWERS_TO_WARN]
    if poor := [row["phrase"] for row in checked if row.get("auc", 1) < POOR_AUC]:
        text = f"For these the model hardly agrees with the answers (AUC under {POOR_AUC}), so reword or remove them"
        emit(Notice(f"{text}: {short_list(poor)}.", warning=True))
