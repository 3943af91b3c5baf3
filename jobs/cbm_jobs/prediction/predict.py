"""`cbm predict`. It needs the run's model files, and neither Ray nor MLflow."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath
from statistics import fmean
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from cbm_core.answers.answer_file import answer_model_notice, check_use
from cbm_core.answers.answer_model import Answers
from cbm_core.answers.concept_values import FAR_OUT, encode_corrections, named_corrections
from cbm_core.answers.uses import USES, as_evidence
from cbm_core.errors import UserError, check_choice, some
from cbm_core.events import Emit, Notice
from cbm_core.gpus import explaining_memory
from cbm_core.images.inputs import Images
from cbm_core.images.resizing import model_view
from cbm_core.inference.concept_maps import ConceptMaps
from cbm_core.saved.model import SavedModel, load_model
from cbm_core.saved.run_address import find_run
from cbm_core.storage.files import Location, PathLike, atomic, digest, locate
from cbm_jobs.analyses.analysis import data_of
from cbm_jobs.common.parameter_types import DataPath, InputFile, RunPath
from cbm_jobs.common.terminal import terminal
from cbm_jobs.prediction.display import frame_row, shown_value
from cbm_jobs.prediction.image_batches import ON_THE_CPU, image_batches, place_for_images
from cbm_jobs.prediction.image_sources import ImageSource, given_images, packed_images
from cbm_jobs.prediction.results import Reader, Result, Said
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.concept_cells import AnswerFile, read_answers


@explaining_memory(ON_THE_CPU)
def predict(
    run: RunPath,
    images: Images = None,
    corrections: Mapping[str, object] | None = None,
    *,
    answers: InputFile | pd.DataFrame | pd.Series | Mapping[str, object] | None = None,
    use: str | None = None,
    split: str | None = None,
    data: DataPath | None = None,
    as_frame: bool = False,
    explain: bool = False,
    maps: bool | PathLike = False,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    skip_bad_images: bool = False,
    quiet: bool = False,
) -> Any:
    """Predict for new images, or for a split of a packed data set, and return a result for each image.

    Args:
        run: The folder of a finished run.
        images: Paths, folders or images in memory. Without them, `split` is predicted, with each truth and loss.
        corrections: Values for all the images, by concept or group, which replace the model's to ask "what if".
        answers: What people say, which is weighed against the image: a table with a column of images, or one dict
            for all the images.
        use: "evidence" or "override", to take `corrections` or `answers` in the other way.
        split: The split to predict, by default "test".
        data: The packed data set that has the split, by default the run's.
        as_frame: Return a DataFrame in place of a list of dicts.
        explain: Add each concept's contribution, and the concept to check next.
        maps: True for each concept's map as an array, or a folder for the maps as pictures.
        sheet: The sheet that has the answers, in a workbook.
        encoding: The encoding of the file of answers, if the detected one is wrong.
        decimal: Its decimal mark, if that is in doubt.
        skip_bad_images: Leave out images that cannot be read.
        quiet: Print only warnings.
    """
    run = find_run(run)
    if (images is None) == (split is None and data is None):
        raise UserError("Give either images, or a split of a packed data set.")
    model, corrections = load_model(run), named_corrections(corrections)
    use = use or ("override" if answers is None else "evidence")
    check_choice("--use", use, USES)
    if corrections and answers is not None:
        raise UserError("Give either --set, which holds for all images, or --answers.")
    if corrections or explain or answers is not None or use == "evidence":
        check_use(model, use)
    if isinstance(answers, Mapping | pd.Series):
        corrections, answers = named_corrections(answers), None
    if maps and not model.predictor.predicts_concepts:
        raise UserError(f"A {model.config.method.name} model predicts no concepts, so it has no maps of them.")
    if not isinstance(maps, bool) and locate(maps).is_file():
        raise UserError(f"{maps} is a file. --maps names a folder for the pictures.")
    evidence = as_evidence(model.answer_model, model.predictor, model.schema) if use == "evidence" else None
    codes, is_asked = encode_corrections(corrections, model.schema.concepts)
    if images is None:
        dataset = data_of(run, data)[0]
        sources, others = packed_images(dataset, split or "test", model.schema.label), list[str]()
    else:
        dataset, (sources, others) = None, given_images(images, model.image_reading, model.bit_depth)
    reader = Reader(model, evidence, answers is not None, bool(maps))
    place_for_images(model, with_heads=not reader.has_heads_on_cpu)
    mapper = ConceptMaps(model.predictor, model.schema, model.config.image_size) if maps else None

    results: list[tuple[ImageSource, Result]] = []
    with terminal(quiet) as emit, torch.no_grad():
        for concept, code in zip(model.schema.concepts, codes[0].tolist(), strict=True):
            if concept.kind == "real" and abs(code) > FAR_OUT:
                text = f"{concept.name} is set {abs(code):,.0f} standard deviations from its training mean."
                emit(Notice(f"{text} Is it in the same units?", warning=True))
        if (note := model.schema.labelling_note) and (model.predictor.predicts_concepts or evidence):
            emit(Notice(note))
        if evidence and (notice := answer_model_notice(evidence.model, run)):
            emit(Notice(notice, warning=True))
        if others:
            emit(Notice(f"These files are not images: {some(others, 3)}."))
        said = (
            {}
            if answers is None
            else _said(AnswerFile(answers, sheet, encoding, decimal), model, dataset, sources, emit)
        )
        for part, pixels in image_batches(model, sources, skip_bad_images, emit):
            part_maps = mapper(pixels) if mapper else None
            for n, (source, result_given) in enumerate(zip(part, reader.read(pixels), strict=True)):
                shown: Result = {}
                for person in said.get(str(source.name)) or [Said(Answers(codes), is_asked)]:
                    result = result_given(person, explain)
                    if part_maps is not None and not shown:
                        shown["maps"] = _maps(model, maps, source, part_maps[n], result.get("uncorrected", result))
                    who = {} if person.annotator is None else {"annotator": person.annotator}
                    results.append(
                        (source, {"image": source.name, **who, **_scored(source, result), **result, **shown})
                    )
    if images is None:
        results.sort(key=lambda pair: pair[0].index)
    if not as_frame:
        return [result for _, result in results]
    index = None if sources[0].index is None else [source.index for source, _ in results]
    return pd.DataFrame([frame_row(result, model.schema.concepts) for _, result in results], index)


def _said(
    file: AnswerFile, model: SavedModel, dataset: Dataset | None, sources: list[ImageSource], emit: Emit
) -> dict[str, list[Said]]:
    """An image that several people answer gets a result for each of them."""
    names = dataset.all_image_names() if dataset else [str(source.name) for source in sources]
    table, said = read_answers(file, model.schema.concepts, names, emit, dataset is None), defaultdict(list)
    for row, image in enumerate(table.images):
        own = slice(row, row + 1)
        said[image].append(
            Said(table.answers[own], table.is_asked[own], table.annotators[row] if table.annotators else None)
        )
    count = sum(str(source.name) in said for source in sources)
    emit(Notice(f"{file.name} has answers for {count:,} of these {len(sources):,} images.", warning=not count))
    return said


def _maps(model: SavedModel, where: bool | PathLike, source: ImageSource, maps: Tensor, result: Result) -> Any:
    concepts = model.schema.concepts
    if isinstance(where, bool):
        return {concept.name: own for concept, own in zip(concepts, maps.numpy(), strict=True)}
    from cbm_jobs.prediction.map_sheets import TILE, map_sheet  # matplotlib is slow to import

    captions = [(c.name, shown_value(result["concepts"][c.name], c.kind == "binary")) for c in concepts]
    with atomic(path := _sheet_path(locate(where), str(source.name))) as scratch:
        scratch.write_bytes(
            map_sheet(model_view(source.read(), TILE, model.config.crop_fraction), maps.numpy(), captions)
        )
    return str(path)


def _sheet_path(folder: Location, image: str) -> Location:
    """The digest tells apart namesakes in different folders."""
    stem = re.sub(r"[^\w.-]", "_", PurePosixPath(image).stem)[:50]
    return folder / f"{stem}-{digest(image)[:8]}.jpg"


def _scored(source: ImageSource, result: Result) -> Result:
    """The loss is the mean over the image's annotations. It is None where the model does not know the class."""
    if not (source.labels and "label" in result):
        return {"truth": source.truth} if source.labels else {}
    if "probabilities" not in result:
        return {"truth": source.truth, "loss": fmean((result["label"] - value) ** 2 for value in source.labels)}
    chances = [result["probabilities"].get(label) for label in source.labels]
    loss = None if None in chances else fmean(-math.log(max(chance, sys.float_info.min)) for chance in chances)
    return {"truth": source.truth, "loss": loss}
