"""`cbm concepts`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, cast

import pandas as pd

from cbm_core.config import BackboneConfig, RunConfig
from cbm_core.errors import UserError, some, suggest
from cbm_core.events import Emit, Notice
from cbm_core.images.inputs import is_path
from cbm_core.models.backbones import TRANSFORMERS_PREFIX
from cbm_core.models.pretrained import stage_weights
from cbm_core.phrases.presence import EVERYDAY
from cbm_core.phrases.screening import FEWEST_IMAGES, class_phrase
from cbm_core.phrases.vision_language import VisionLanguageModel
from cbm_core.saved.model import create_method
from cbm_core.storage.files import Location, PathLike, digest, is_writable, listed, locate, read_json
from cbm_distributed.launch.launcher import launcher_for
from cbm_distributed.launch.resources import Resources, is_on_cluster, resolve_resources
from cbm_distributed.launch.shared_storage import after_checking, marks_in
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.analysis import Analysis
from cbm_jobs.common import plots
from cbm_jobs.common.parameter_types import DataPath, Glob, InputFile, OutputFolder, Shown
from cbm_jobs.common.terminal import terminal
from cbm_jobs.phrases.concept_layers import write_concept_layer
from cbm_jobs.phrases.known_answers import known_answers
from cbm_jobs.phrases.phrase_files import Phrase, Phrases, read_phrases
from cbm_jobs.phrases.phrase_scores import PhraseScores
from cbm_jobs.phrases.results import LabellingResult
from cbm_jobs.phrases.worker import embed
from cbm_jobs.runs import run_records
from cbm_jobs.runs.recipe_files import load_config
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.manifest import MANIFEST, PHRASES
from cbm_shards.packing.destination import check_destination
from cbm_shards.packing.layers import reference_to
from cbm_shards.problems import listing
from cbm_shards.tables.concept_cells import AnswerFile
from cbm_shards.tables.table_files import is_workbook

MODEL = "google/siglip2-base-patch16-224"
NEAR_CHANCE, FEWEST_ANSWERS = 0.6, 20  # an AUC, and the answers that it takes to warn of it
RESUMING = "The same command goes on from the images that are done."


def label_concepts(
    data: DataPath,
    out: OutputFolder,
    phrases: InputFile | Phrases,
    *,
    model: Annotated[PathLike, Shown("NAME")] = MODEL,
    answers: InputFile | pd.DataFrame | None = None,
    keep: Glob | Sequence[Glob] = (),
    backbone: Annotated[str, Shown("NAME")] | None = None,
    stages: OutputFolder | None = None,
    precision: Literal["fastest", "auto", "bf16", "fp16", "fp32"] = "fastest",
    sheet: Annotated[str, Shown("NAME")] | None = None,
    encoding: Annotated[str, Shown("NAME")] | None = None,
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
    dataset, folder, model = Dataset(data), locate(out), str(model)
    reference_to(dataset.location(dataset.split("train").index), folder)  # now, rather than after all the work
    dataset.verify(checksums=False)
    if dataset.schema.model_labelled:
        raise UserError(f"{data} has model-labelled concepts already. Give all the phrases, and the data without them.")
    resources, run = resolve_resources(workers, cpus_per_worker, gpus_per_worker), RunFolder(folder / PHRASES)
    if run.record() is None and not (run.path.is_dir() and list(folder.iterdir()) == [run.path]):
        check_destination(folder)
    learner = _frozen(backbone or BackboneConfig().name, precision)
    store = locate(stages) if stages else _usual_store(dataset, run)

    with terminal(quiet) as emit:
        # --sheet goes to each file that is a workbook. If neither is, reading the phrases refuses it.
        answers_sheet = sheet if answers is not None and is_workbook(answers) else None
        has_sheets = is_path(phrases) and is_workbook(str(phrases))
        given = read_phrases(phrases, sheet if has_sheets or not answers_sheet else None, encoding, emit)
        kept = _kept(given, listed(keep))
        file = None if answers is None else AnswerFile(answers, answers_sheet, encoding)
        said = known_answers(dataset, [phrase.concept for phrase in given], file, emit)
        settings = {"model": model, "backbone": learner.backbone.name, "precision": precision, "keep": listed(keep)}
        settings |= {"phrases": digest(given), "answers": digest(said.to_csv())}
        settings |= {"data.fingerprint": dataset.manifest.fingerprint}

        is_finished = partial(_is_finished, run, settings, store)
        reader = None if is_finished() else _checked_model(model, given, learner, dataset)

        def begin() -> None:
            if not is_finished():
                record = run.record()
                if record is None or record.settings != settings:  # no work is lost: the embeddings hold it all
                    record = run_records.new_record(run, dataset.folder.name, settings)
                run_records.start(run, record.model_copy(update={"name": folder.name}), settings)

        with run_records.opened_run(run, begin, emit, resuming=RESUMING):
            if reader is None or is_finished():
                emit(Notice(f"{out} is already finished."))
            else:
                scores, features = _scores(dataset, reader, model, learner, given, said, store, resources, emit)
                rows = scores.verdicts(given, features, kept)
                _analysis(rows, model, folder.name).save(run)
                _tell_of(rows, emit)
                chosen = [n for n, row in enumerate(rows) if not row["dropped"]]
                names = [given[n].concept for n in chosen]
                write_concept_layer(dataset, folder, names, _shown(model), partial(scores.values, chosen))
    stored = read_json(run.analyses / "phrases.json")
    return cast(LabellingResult, {key: stored[key] for key in ("model", "kept", "auc", "phrases")})


def _is_finished(run: RunFolder, settings: dict[str, Any], store: Location) -> bool:
    """Until it is, any setting may change."""
    if (record := run.record()) is None or not (run.path.parent / MANIFEST).is_file():
        return False
    if changed := [key for key in settings if record.settings.get(key) != settings[key]]:
        raise UserError(
            f"{run.path.parent} was made with other {some(changed)}, and runs may have been trained on it. Remove it, "
            f"or choose another --out. The images' embeddings in {store} are used again."
        )
    return True


def _frozen(backbone: str, precision: str, **more: Any) -> RunConfig:
    """As `cbm train` has it with these keys, so that the two share their features."""
    keys = {"backbone.name": backbone, "backbone.frozen": True, "augment": "none", "precision": precision}
    return load_config("baseline", keys | more)


def _usual_store(dataset: Dataset, run: RunFolder) -> Location:
    """Beside the images, where the next list of phrases finds it."""
    home = dataset.base or dataset.folder
    return (home if is_writable(home) else run.path) / "stages"


def _shown(model: str) -> str:
    return Path(model).resolve().name if Path(model).is_dir() else model


def _kept(phrases: Sequence[Phrase], patterns: Sequence[str]) -> set[int]:
    kept = set()
    for pattern in patterns:
        found = {
            n for n, names in enumerate(phrases) if any(name == pattern or fnmatchcase(name, pattern) for name in names)
        }
        if not found:
            raise UserError(f"--keep {pattern!r} is none of the phrases. {suggest(pattern, (p.text for p in phrases))}")
        kept |= found
    return kept


def _checked_model(name: str, phrases: Sequence[Phrase], learner: RunConfig, dataset: Dataset) -> VisionLanguageModel:
    """Finds mistakes and downloads weights before any image is read."""
    create_method(learner, dataset.schema, fetch_weights=dataset.split("train").images >= FEWEST_IMAGES)
    model = VisionLanguageModel(name)
    model.check_lengths([phrase.text for phrase in phrases])
    return model


def _scores(
    dataset: Dataset,
    model: VisionLanguageModel,
    name: str,
    learner: RunConfig,
    phrases: Sequence[Phrase],
    answers: pd.DataFrame,
    store: Location,
    resources: Resources,
    emit: Emit,
) -> tuple[PhraseScores, Any]:
    """And the learner's features of the train split, if that has enough images to judge by."""
    source = str(Path(name).resolve()) if Path(name).is_dir() else name  # workers have another working directory
    passes = [
        (_frozen(TRANSFORMERS_PREFIX + source, learner.precision, image_size=model.image_size), [*dataset.parts()])
    ]
    if dataset.split("train").images >= FEWEST_IMAGES:
        passes.append((learner, ["train"]))
    else:
        emit(Notice(f"With under {FEWEST_IMAGES} training images, phrases are not checked by correlations.", True))
    images = sum(split.images for split in dataset.manifest.stored_splits.values())
    emit(Notice(f"Scoring {images:,} images against {len(phrases):,} phrases with {name}: {resources}."))
    texts = [*(phrase.text for phrase in phrases), *map(class_phrase, dataset.schema.label.classes), *EVERYDAY]
    embedded_texts = model.embed(texts, store, emit)
    for config, _ in passes if is_on_cluster() else ():
        stage_weights(config, store)
    with marks_in(dataset.folder, store) as marks:
        job = partial(after_checking, marks, partial(embed, passes, dataset.folder, store))
        of_model, *of_learner = launcher_for(resources).run(job, emit)
    scores = PhraseScores(dataset, model, {n: part.read() for n, part in of_model.items()}, embedded_texts, answers)
    return scores, of_learner[0]["train"].read() if of_learner else None


def _analysis(rows: list[dict[str, Any]], model: str, title: str) -> Analysis:
    kept = [row for row in rows if not row["dropped"]]
    aucs = [row["auc"] for row in kept if "auc" in row]
    result = {"model": _shown(model), "kept": len(kept), "auc": fmean(aucs) if aucs else None, "phrases": rows}
    plot = partial(plots.bars, kept or rows, "concept", ["yes", "learnability", "auc"], f"{title}: model-labelled")
    return Analysis("phrases", result, rows, [{"kept": float(len(kept)), "auc": result["auc"]}], plot)


def _tell_of(rows: Sequence[dict[str, Any]], emit: Emit) -> None:
    if dropped := [f"{row['phrase']}: {row['dropped']}, since {row['detail']}" for row in rows if row["dropped"]]:
        text = listing(f"{len(dropped):,} of {len(rows):,} phrases are dropped, unless --keep names them", dropped)
        if len(dropped) == len(rows):
            raise UserError(text)
        emit(Notice(text, warning=True))
    judged = (row for row in rows if not row["dropped"] and row.get("answers", 0) >= FEWEST_ANSWERS)
    if poor := [row["phrase"] for row in judged if row.get("auc", 1) < NEAR_CHANCE]:
        text = f"For these the model hardly agrees with the answers (AUC under {NEAR_CHANCE}), so reword or remove them"
        emit(Notice(f"{text}: {some(poor)}.", warning=True))
